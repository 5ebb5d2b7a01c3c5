features:
- site
kind: binary
name: versions
outcomes:
  delay: 0 days
  table: results
  value: died
predictions:
  challengers:
  - rival
  id: id
  table: scores
  time: at
  value: risk
  version: model
  weight: size
reference:
  before: 2024-01-29
  from: 2024-01-01
source: sqlite:///source.db
store: sqlite:///store.db
until: 2024-04-29
