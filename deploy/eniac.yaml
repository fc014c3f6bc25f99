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
    resources: [nodes, pods]
    verbs: [list, watch]
  # The taint, the condition and the Event of a node that has no address left.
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
                    values: [fargate, hybrid, auto]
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
      volumes:
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: sysctls, hostPath: { path: /proc/sys/net, type: Directory } }
        - { name: cni-programs, hostPath: { path: /opt/cni/bin, type: DirectoryOrCreate } }
        - { name: cni-configs, hostPath: { path: /etc/cni/net.d, type: DirectoryOrCreate } }
        - { name: run, hostPath: { path: /run/eniac, type: DirectoryOrCreate } }
        - { name: state, hostPath: { path: /var/lib/eniac, type: DirectoryOrCreate } }
        - { name: aws-node, hostPath: { path: /var/run/aws-node, type: DirectoryOrCreate } }
        - { name: xtables-lock, hostPath: { path: /run/xtables.lock, type: FileOrCreate } }
