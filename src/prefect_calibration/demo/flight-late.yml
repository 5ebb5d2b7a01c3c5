# Will a flight that is leaving New York arrive over 15 minutes late? A sample of 2013.
# Data: Hadley Wickham, nycflights13 (CC0), from the US Bureau of Transportation Statistics.
name: flight-late
source: sqlite:///demo.db
predictions: {table: flights, time: departed_at, value: late_risk}
outcomes: {value: late, delay: 1 day}
timezone: America/New_York
reference: {from: 2013-01-07, before: 2013-04-01}
segments: [origin]
features: [dep_delay, distance, carrier]
report: flight-late.html
until: 2013-12-30  # The data end here. A live monitor leaves this out.
