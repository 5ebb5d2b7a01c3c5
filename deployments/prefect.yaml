# From this folder:
#   prefect work-pool create calibration --type process
#   prefect deploy --all
#   prefect worker start --pool calibration
name: calibration

# Where the worker finds monitors/. For a worker on another machine, use git_clone instead.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

deployments:
  - name: readmission
    entrypoint: prefect_calibration.flows.monitor_calibration
    parameters: {monitor: monitors/readmission.yml}
    schedules:
      - {cron: "0 6 * * *", timezone: Europe/London}
    concurrency_limit: 1
    tags: [calibration]
    work_pool: {name: calibration}

  # People start these by hand. The monitor creates the deployment for its reviews itself.
  - &by_hand
    name: readmission
    entrypoint: prefect_calibration.flows.recalibrate_model
    parameters: {monitor: monitors/readmission.yml}
    concurrency_limit: 1
    tags: [calibration]
    work_pool: {name: calibration}
  - <<: *by_hand
    entrypoint: prefect_calibration.flows.acknowledge_incident
  - <<: *by_hand
    entrypoint: prefect_calibration.flows.roll_back_recalibration
