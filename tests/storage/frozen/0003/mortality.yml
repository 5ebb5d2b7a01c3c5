features:
- site
- risk
name: mortality
outcomes:
  delay: 0 days
  table: results
  value: died
predictions:
  id: id
  table: scores
  time: at
  value: risk
recalibration:
  approval: auto
  logged: raw
reference:
  before: 2024-01-29
  from: 2024-01-01
segments:
- site
source: sqlite:///source.db
store: sqlite:///store.db
until: 2024-04-29
