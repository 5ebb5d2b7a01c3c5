# A regression model on one lasting machine. Its secrets are environment variables, and its store
# is calibration.db beside this file.
name: length-of-stay
kind: regression
source: ${WAREHOUSE_URL}
predictions: {table: ml.stays, time: admitted_at, value: predicted_days}
outcomes: {value: actual_days, delay: 60 days}
window: month
schedule: "30 6 * * *"
report: length-of-stay.html
alerts:
  - url: ${SLACK_URL}
  - webhook: ${TICKET_HOOK_URL}
    when: [drift, bad_data, no_data, failed]
