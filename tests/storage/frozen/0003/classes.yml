features:
- site
kind: multiclass
name: classes
outcomes:
  delay: 0 days
  table: results
  value: died
predictions:
  id: id
  table: scores
  time: at
  value:
    '0': rest
    '1': risk
reference:
  before: 2024-01-29
  from: 2024-01-01
source: sqlite:///source.db
store: sqlite:///store.db
until: 2024-04-29
