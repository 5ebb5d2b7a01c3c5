# A binary model on a work pool. Every secret is a Prefect block, so the worker needs no settings.
name: readmission
source: {block: secret/warehouse}
store: {block: secret/calibration-store}
predictions: {table: ml.predictions, id: encounter_id, time: scored_at, value: risk}
outcomes: {table: ml.outcomes, value: readmitted, delay: 30 days}
reference: {from: 2025-01-06, before: 2025-06-30}
timezone: Europe/London
segments: [hospital, age_band]
schedule: "0 6 * * *"
alerts:
  - block: slack-webhook/on-call
  - url: {block: secret/clinical-lead-email}
    when: [drift, miscalibrated, closed]
  - deployment: retrain/prod
    when: [drift]
