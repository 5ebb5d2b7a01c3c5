# A model that is retrained when it drifts. retrain.py does that, and fills in `challenger`.
name: mortality
source: ${MODEL_DATABASE}
predictions:
  table: predictions
  id: id
  time: scored_at
  value: risk
  version: model_version
  challengers: [challenger]
outcomes: {table: outcomes, value: died, delay: 7 days}
features: [age, lactate]
recalibration: {propose: manual}
alerts:
  - webhook: ${MODEL_TEAM_WEBHOOK}
  - deployment: retrain/challenger
