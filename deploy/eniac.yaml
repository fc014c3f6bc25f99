---
# Source: eniac/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
  namespace: kube-system
---
# Source: eniac/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
rules:
  - apiGroups: [crd.k8s.amazonaws.com]
    resources: [eniconfigs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io, networking.k8s.aws]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  # The agent starts to enforce a kind of policy as soon as its CRD is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io, clusternetworkpolicies.networking.k8s.aws]
    verbs: [list, watch]
  # The taint of a node that has no address left, the Node conditions, and the Events on the node and its pods.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: eniac/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: eniac
subjects:
  - kind: ServiceAccount
    name: eniac
    namespace: kube-system

---
# Source: eniac/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: eniac
      app.kubernetes.io/instance: eniac
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eniac
        app.kubernetes.io/instance: eniac
    spec:
      serviceAccountName: eniac
      priorityClassName: system-node-critical
      hostNetwork: true
      # The cluster's DNS runs in pods, which wait for eniac.
      dnsPolicy: Default
      terminationGracePeriodSeconds: 10
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: "linux"
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - hybrid
                - auto
      containers:
        - name: eniac
          image: REPOSITORY:0.1.0
          imagePullPolicy: IfNotPresent
          args: [run]
          readinessProbe:
            exec:
              command: [eniac, probe, ready]
            periodSeconds: 5
            timeoutSeconds: 15
          livenessProbe:
            exec:
              command: [eniac, probe, live]
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 15
          # aws-node claims the same port, so the scheduler never puts both on one node.
          ports:
            - name: metrics
              containerPort: 61678
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Where NVIDIA's runtime is the default, this has it leave the container alone.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          securityContext:
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_NICE]
            allowPrivilegeEscalation: false
            # The default profiles let no container write to bpffs or the node's folders.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 25m
              memory: 64Mi
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: sysctls, mountPath: /host/proc/sys/net }
            - { name: cni-programs, mountPath: /host/opt/cni/bin }
            - { name: cni-configs, mountPath: /host/etc/cni/net.d }
            - { name: run, mountPath: /run/eniac }
            - { name: state, mountPath: /var/lib/eniac }
            - { name: aws-node, mountPath: /var/run/aws-node }
            - { name: xtables-lock, mountPath: /run/xtables.lock }
            - { name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true }
      volumes:
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: sysctls, hostPath: { path: /proc/sys/net, type: Directory } }
        - { name: cni-programs, hostPath: { path: /opt/cni/bin, type: DirectoryOrCreate } }
        - { name: cni-configs, hostPath: { path: /etc/cni/net.d, type: DirectoryOrCreate } }
        - { name: run, hostPath: { path: /run/eniac, type: DirectoryOrCreate } }
        - { name: state, hostPath: { path: /var/lib/eniac, type: DirectoryOrCreate } }
        - { name: aws-node, hostPath: { path: /var/run/aws-node, type: DirectoryOrCreate } }
        - { name: xtables-lock, hostPath: { path: /run/xtables.lock, type: FileOrCreate } }
        - { name: pod-resources, hostPath: { path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate } }

---
# Source: eniac/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status, pods]
      - apiGroups: [vpcresources.k8s.aws]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [cninodes]
  matchConditions:
    - name: is-eniac
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:eniac'
  variables:
    - name: kind
      expression: request.kind.kind
    - name: node
      expression: "variables.kind == 'Pod' ? dyn(object).spec.?nodeName.orValue('') : object.metadata.name"
    - name: newAnnotations
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: newLabels
      expression: dyn(object).metadata.?labels.orValue({})
    - name: newMetadata
      expression: dyn(object).metadata
    - name: newSpec
      expression: dyn(object).?spec.orValue({})
    - name: newStatus
      expression: dyn(object).?status.orValue({})
    - name: newTaints
      expression: variables.newSpec.?taints.orValue([]).filter(it, it.key != 'eniac.io/no-addresses' || it.effect != 'NoSchedule')
    - name: newConditions
      expression: variables.newStatus.?conditions.orValue([]).filter(it, it.type != 'PodAddressesUnavailable' && !it.type.startsWith('eniac.io/'))
    - name: oldAnnotations
      expression: dyn(oldObject).metadata.?annotations.orValue({})
    - name: oldLabels
      expression: dyn(oldObject).metadata.?labels.orValue({})
    - name: oldMetadata
      expression: dyn(oldObject).metadata
    - name: oldSpec
      expression: dyn(oldObject).?spec.orValue({})
    - name: oldStatus
      expression: dyn(oldObject).?status.orValue({})
    - name: oldTaints
      expression: variables.oldSpec.?taints.orValue([]).filter(it, it.key != 'eniac.io/no-addresses' || it.effect != 'NoSchedule')
    - name: oldConditions
      expression: variables.oldStatus.?conditions.orValue([]).filter(it, it.type != 'PodAddressesUnavailable' && !it.type.startsWith('eniac.io/'))
  validations:
    - message: eniac may change only what belongs to the node that its pod runs on
      reason: Forbidden
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).all(name, name == variables.node)
    - message: eniac may change only its own labels and annotations
      reason: Forbidden
      expression: >-
        variables.oldMetadata.all(key, key in ['labels', 'annotations', 'managedFields', 'generation'] || key in variables.newMetadata) && variables.newMetadata.all(key, key in ['labels', 'annotations', 'managedFields', 'generation'] || (key in variables.oldMetadata && variables.newMetadata[key] == variables.oldMetadata[key])) &&
        variables.oldLabels.all(key, key in ['vpc.amazonaws.com/has-trunk-attached', 'vpc.amazonaws.com/eniConfig'] || key in variables.newLabels) && variables.newLabels.all(key, key in ['vpc.amazonaws.com/has-trunk-attached', 'vpc.amazonaws.com/eniConfig'] || (key in variables.oldLabels && variables.newLabels[key] == variables.oldLabels[key])) &&
        variables.oldAnnotations.all(key, key in ['eniac.io/pod-addresses', 'vpc.amazonaws.com/pod-ips'] || key in variables.newAnnotations) && variables.newAnnotations.all(key, key in ['eniac.io/pod-addresses', 'vpc.amazonaws.com/pod-ips'] || (key in variables.oldAnnotations && variables.newAnnotations[key] == variables.oldAnnotations[key]))
    - message: eniac may change only its own taint, and a CNINode's features
      reason: Forbidden
      expression: >-
        variables.oldSpec.all(key, key in ['taints', 'features'] || key in variables.newSpec) && variables.newSpec.all(key, key in ['taints', 'features'] || (key in variables.oldSpec && variables.newSpec[key] == variables.oldSpec[key])) &&
        variables.newTaints == variables.oldTaints
    - message: eniac may change only its own conditions
      reason: Forbidden
      expression: >-
        variables.oldStatus.all(key, key in ['conditions'] || key in variables.newStatus) && variables.newStatus.all(key, key in ['conditions'] || (key in variables.oldStatus && variables.newStatus[key] == variables.oldStatus[key])) &&
        size(variables.newConditions) == size(variables.oldConditions) &&
        variables.oldConditions.all(it, it in variables.newConditions)
---
# Source: eniac/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: eniac
  labels:
    app.kubernetes.io/name: eniac
    app.kubernetes.io/instance: eniac
spec:
  policyName: eniac
  validationActions: [Deny]
