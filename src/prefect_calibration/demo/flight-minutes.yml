# How many minutes late will a flight that is leaving New York arrive? A sample of 2013.
# Data: Hadley Wickham, nycflights13 (CC0), from the US Bureau of Transportation Statistics.
name: flight-minutes
kind: regression
source: sqlite:///demo.db
predictions: {table: flights, time: departed_at, value: expected_delay}
outcomes: {value: arr_delay, delay: 1 day}
timezone: America/New_York
reference: {from: 2013-01-07, before: 2013-04-01}
report: flight-minutes.html
until: 2013-12-30  # The data end here. A live monitor leaves this out.
