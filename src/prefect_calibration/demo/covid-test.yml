# Will a COVID-19 test be positive? De-identified tests at a children's hospital in 2020.
# Data: Peter Higgins, the R package medicaldata (MIT licence).
name: covid-test
source: sqlite:///demo.db
predictions: {table: covid_predictions, id: id, time: predicted_at, value: prediction}
outcomes: {table: covid_results, value: positive, delay: 0 days}
reference: {from: 2020-03-16, before: 2020-04-27}
features: [age, gender, drive_through]
quality: {suite: covid-test.suite.json}  # Written by `prefect-calibration suite`.
recalibration: {logged: raw}
report: covid-test.html
until: 2020-06-15  # The data end here. A live monitor leaves this out.
