features:
- site
kind: binary
name: offsets
outcomes:
  delay: 0 days
  table: results
  value: died
predictions:
  id: id
  table: scores
  time: at
  value: mended
recalibration:
  by:
  - site
  logged: raw
reference:
  file: validation.csv
segments:
- site
source: sqlite:///source.db
store: sqlite:///store.db
until: 2024-04-29
