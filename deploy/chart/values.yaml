image:
  # Required: where you pushed the image that `cargo xtask dist` makes.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  # Such as sha256:0a1b…, to pin the image.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes that eniac runs on. aws-node must be kept off them.
nodeSelector: {}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: eks.amazonaws.com/compute-type
              operator: NotIn
              values: [fargate, hybrid, auto]
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

# aws-node's variables and eniac's own, as NAME: VALUE. See docs/settings.md.
env: {}

# ENIConfigs to create, by name. They take effect with AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG.
#   us-west-2a:
#     subnet: subnet-0a
#     securityGroups: [sg-0a]    # optional: the primary ENI's by default
#     extraSubnets: [subnet-0b]  # optional: tried in order when the first runs out
#     snat: none                 # optional, for a team's ENIConfig: none, node, or a list of IPv4 ranges
eniConfigs: {}

# Runs `eniac uninstall` on each node in place of the agent. "hand-back" leaves the pods for aws-node to take
# over. "clean" leaves nothing of eniac, and refuses a node with running pods. "force" cuts those off.
uninstall: ""

serviceAccount:
  create: true
  # The release's name by default.
  name: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# Lets each agent's token change only eniac's own fields, and only on its own node. It needs Kubernetes 1.30.
admissionPolicy:
  enabled: true

# For the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The alerts of monitoring/alerts.yaml, for the same.
prometheusRule:
  enabled: false
  labels: {}

# monitoring/dashboard.json, in a ConfigMap that Grafana's sidecar finds by its labels.
dashboard:
  enabled: false
  # The release's by default.
  namespace: ""
  labels:
    grafana_dashboard: "1"

# AWS's network policy agent, as a second container. eniac then leaves network policy to it.
networkPolicyAgent:
  enabled: false
  # Required: the whole reference, as in aws-node's container aws-eks-nodeagent.
  image: ""
  # standard or strict.
  enforcingMode: standard
  extraArgs: []
  resources:
    requests:
      cpu: 25m

resources:
  requests:
    cpu: 25m
    memory: 64Mi

# kubelet's --root-dir. The agent asks the socket in its folder pod-resources which GPUs and EFAs each pod has.
kubeletRoot: /var/lib/kubelet

# In place of four capabilities, should the node's security module stand in their way.
privileged: false

# For nodes whose default container runtime is a GPU one: name a RuntimeClass for plain runc.
runtimeClassName: ""
podAnnotations: {}
podLabels: {}
maxUnavailable: 10%
# A DaemonSet's updateStrategy, in place of a rolling update with the maxUnavailable above.
updateStrategy: {}

# For the agent's container, such as a proxy's CA bundle.
extraVolumes: []
extraVolumeMounts: []
