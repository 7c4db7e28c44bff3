# A Databricks workspace on GCP, with a volume for gpuflow. docs/databricks.md has the sign-in.
#   gpuflow workspace plan examples/workspaces/gcp.yaml
name: training
cloud: gcp
region: us-central1
account_id: 00000000-0000-0000-0000-000000000000   # of the Databricks account
project: my-project
service_account: databricks-admin@my-project.iam.gserviceaccount.com
# store: gs://my-bucket/gpuflow                    # keeps the state, which `delete` needs
