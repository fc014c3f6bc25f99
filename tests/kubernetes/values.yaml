# The chart's values for tests/scenarios/cluster.toml.
image:
  repository: localhost/eniac
  pullPolicy: Never
maxUnavailable: 2
env:
  # The simulator, on each node's loopback.
  AWS_ENDPOINT_URL_EC2: http://127.0.0.1:8773
  AWS_EC2_METADATA_SERVICE_ENDPOINT: http://127.0.0.1:1338
  AWS_ACCESS_KEY_ID: simulated
  AWS_SECRET_ACCESS_KEY: simulated
  AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG: true
  ENI_CONFIG_LABEL_DEF: topology.kubernetes.io/zone
  # The simulated devices.
  ENIAC_SYSFS: /simulator/sysfs
  ENIAC_DRIVER_COUNTERS: /simulator/drivers/ena
  ENIAC_NVIDIA_PROCFS: /simulator/drivers/nvidia
extraVolumes:
  - { name: simulator, hostPath: { path: /var/lib/simulator } }
extraVolumeMounts:
  - { name: simulator, mountPath: /simulator }
eniConfigs:
  us-west-2a:
    subnet: subnet-pod
    securityGroups: [sg-pods]
