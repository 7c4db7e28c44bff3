"""Errors as the vendors worded them, from users' public reports. Ids and names are shortened.

Each has its target, what a run should make of it, and the report if its address is known.
"""

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.infra.targets.billing.errors import Denied

RECORDED = [
    # fastai/course-v3#165
    ("gcp", NoCapacity, "Quota 'GPUS_ALL_REGIONS' exceeded. Limit: 0.0 globally."),
    # Zhen-Dong/HAWQ#4
    (
        "gcp",
        NoCapacity,
        "The zone 'projects/p/zones/us-central1-a' does not have enough resources available to "
        "fulfill the request. Try a different zone, or try again later.",
    ),
    # kubernetes/k8s.io#9834
    ("gcp", NoCapacity, "code: ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"),
    (
        "gcp",
        NoCapacity,
        "A n1-standard-4 VM instance with 1 nvidia-tesla-t4 accelerator(s) is currently "
        "unavailable in the us-central1-b zone.",
    ),
    # bsteuber/lizzie-gcloud-setup#6
    (
        "gcp",
        NoCapacity,
        "The resource 'projects/p/zones/europe-west2-c/acceleratorTypes/nvidia-tesla-v100' "
        "was not found",
    ),
    (
        "gcp",
        Denied,
        "Error creating instance: googleapi: Error 403: Required 'compute.instances.create' "
        "permission for 'projects/p/zones/us-central1-a/instances/i', forbidden",
    ),
    ("gcp", TryAgain, "googleapi: Error 403: Quota exceeded for quota metric 'Queries' and limit"),
    # hashicorp/terraform#31522
    (
        "aws",
        NoCapacity,
        "An error occurred (InsufficientInstanceCapacity) when calling the RunInstances "
        "operation (reached max retries: 2): We currently do not have sufficient t2.micro "
        "capacity in zones with support for 'gp2' volumes.",
    ),
    # hashicorp/terraform#1891
    ("aws", NoCapacity, "InstanceLimitExceeded: Your quota allows for 0 more running instance(s)."),
    (
        "aws",
        NoCapacity,
        "* creating EC2 Instance: operation error EC2: RunInstances, https response error "
        "StatusCode: 400, RequestID: cb90, api error VcpuLimitExceeded: You have requested more "
        "vCPU capacity than your current vCPU limit of 8 allows",
    ),
    (
        "aws",
        Denied,
        "operation error EC2: DescribeSubnets, https response error StatusCode: 403, RequestID: "
        "310f, api error UnauthorizedOperation: You are not authorized to perform this operation.",
    ),
    (
        "aws",
        TryAgain,
        "operation error EC2: DescribeVolumes, https response error StatusCode: 503, api error "
        "RequestLimitExceeded: Request limit exceeded",
    ),
    # MallocArray/obico-oraclecloud#22
    (
        "oci",
        NoCapacity,
        "Error: 500-InternalError, Out of host capacity.\nSuggestion: The service for this "
        "resource encountered an error. Please contact support for help with service: "
        "Core Instance",
    ),
    # oracle-quickstart/oci-cloudnative#110
    (
        "oci",
        NoCapacity,
        "Service error:InternalError. Out of host capacity.. http status code: 500.",
    ),
    # clementalo9/n8n_oci#46
    (
        "oci",
        NoCapacity,
        "Out of capacity for shape VM.Standard.A1.Flex in availability domain AD-1.",
    ),
    (
        "oci",
        NoCapacity,
        "Error: 400-LimitExceeded, The following service limits were exceeded: vcn-count",
    ),
    ("oci", TryAgain, "Error: 429-TooManyRequests, Too many requests for the user"),
    (
        "oci",
        Denied,
        "Error: 404-NotAuthorizedOrNotFound, Authorization failed or requested resource not found.",
    ),
    # google-deepmind/xmanager#29
    (
        "vertex",
        NoCapacity,
        "ResourceExhausted: 429 The following quota metrics exceed quota limits: "
        "aiplatform.googleapis.com/custom_model_training_tpu_v2",
    ),
    # GoogleCloudPlatform/training-data-analyst#1811
    (
        "vertex",
        Denied,
        "PermissionDenied: 403 Permission denied on resource project My First Project.",
    ),
    # databricks-industry-solutions/pixels#24
    (
        "databricks",
        NoCapacity,
        "Cluster 1102 is in unexpected state Terminated: "
        "AZURE_QUOTA_EXCEEDED_EXCEPTION(CLIENT_ERROR): azure_error_code:QuotaExceeded",
    ),
    # MicrosoftLearning/DP-200-Implementing-an-Azure-Data-Solution#88
    (
        "databricks",
        NoCapacity,
        "Azure error message: Operation could not be completed as it results in exceeding "
        "approved Total Regional Cores quota.",
    ),
    # NVIDIA/cudf-spark#11714
    (
        "databricks",
        NoCapacity,
        "InsufficientInstanceCapacity: Could not complete request as AWS does not currently "
        "have enough available capacity to fulfill your request for instance type g5.4xlarge.",
    ),
    # databrickslabs/dolly#42
    (
        "databricks",
        GpuflowError,
        "Unexpected startup failure: An unexpected error occurred while setting up the cluster.",
    ),
]
