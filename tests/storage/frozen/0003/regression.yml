alerts:
- webhook: ${FROZEN_STORE_HOOK}
kind: regression
name: regression
outcomes:
  delay: 0 days
  table: results
  value: died
predictions:
  id: id
  table: scores
  time: at
  value: risk
reference:
  before: 2024-01-29
  from: 2024-01-01
source: sqlite:///source.db
store: sqlite:///store.db
until: 2024-04-29
