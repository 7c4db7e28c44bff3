# A Databricks workspace on AWS, with a volume for gpuflow. docs/databricks.md has the sign-in.
#   gpuflow workspace plan examples/workspaces/aws.yaml
name: training
cloud: aws
region: us-east-1
account_id: 00000000-0000-0000-0000-000000000000   # of the Databricks account
# store: s3://my-bucket/gpuflow                    # keeps the state, which `delete` needs
