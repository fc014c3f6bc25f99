{{- $policy := .Values.networkPolicyAgent }}
{{- $hasPolicyAgent := and $policy.enabled (not .Values.uninstall) }}
{{- $env := deepCopy .Values.env }}
{{- if $policy.enabled }}
{{- if and (include "eniac.isOn" $env.ENABLE_IPv4) (include "eniac.isOn" $env.ENABLE_IPv6) }}
{{- fail "networkPolicyAgent enforces one IP family and passes the other, and pods are to have both: turn off env.ENABLE_IPv4, env.ENABLE_IPv6 or networkPolicyAgent.enabled" }}
{{- end }}
{{- $_ := set $env "NETWORK_POLICY_ENFORCING_MODE" $policy.enforcingMode }}
{{- else if has (toString $env.NETWORK_POLICY_ENFORCING_MODE) (list "standard" "strict") }}
{{- fail "env.NETWORK_POLICY_ENFORCING_MODE makes every new pod wait for AWS's policy agent, which is off: set networkPolicyAgent.enabled, or remove the variable to let eniac enforce network policy" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      {{- include "eniac.labels" . | nindent 6 }}
  updateStrategy:
    {{- if and .Values.updateStrategy (not .Values.uninstall) }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ if .Values.uninstall }}100%{{ else }}{{ .Values.maxUnavailable }}{{ end }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "eniac.labels" . | nindent 8 }}
        {{- range $name, $value := omit .Values.podLabels "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
        {{ $name }}: {{ include "eniac.text" $value }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "eniac.serviceAccount" . }}
      priorityClassName: {{ .Values.priorityClassName }}
      hostNetwork: true
      # The cluster's DNS runs in pods, which wait for eniac.
      dnsPolicy: Default
      terminationGracePeriodSeconds: 10
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- range $name, $value := merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector }}
        {{ $name }}: {{ include "eniac.text" $value }}
        {{- end }}
      affinity:
        {{- toYaml .Values.affinity | nindent 8 }}
      containers:
        - name: eniac
          image: {{ required "set image.repository to where you pushed the image that `cargo xtask dist` makes" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.uninstall }}
          args: [uninstall, --yes, {{ if eq .Values.uninstall "hand-back" }}--hand-back, {{ else if eq .Values.uninstall "force" }}--force, {{ end }}--then-wait]
          readinessProbe:
            exec:
              command: [eniac, probe, uninstalled]
            periodSeconds: 2
            timeoutSeconds: 5
          {{- else }}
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
              containerPort: {{ $env.ENIAC_METRICS_ADDRESS | default ":61678" | splitList ":" | last }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Where NVIDIA's runtime is the default, this has it leave the container alone.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            {{- range $name, $value := $env }}
            {{- if not (kindIs "invalid" $value) }}
            - name: {{ $name }}
              value: {{ include "eniac.text" $value }}
            {{- end }}
            {{- end }}
          securityContext:
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_NICE{{ if include "eniac.isOn" .Values.env.ENABLE_POD_ENI }}, NET_RAW{{ end }}]
            allowPrivilegeEscalation: false
            # The default profiles let no container write to bpffs or the node's folders.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            {{- end }}
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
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
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- if $hasPolicyAgent }}
        - name: aws-eks-nodeagent
          image: {{ required "set networkPolicyAgent.image to that of aws-node's container aws-eks-nodeagent" $policy.image | quote }}
          args:
            - --enable-network-policy=true
            - --enable-ipv6={{ if include "eniac.isOn" .Values.env.ENABLE_IPv6 }}true{{ else }}false{{ end }}
            - --metrics-bind-addr=:8162
            - --health-probe-bind-addr=:8163
            {{- range $policy.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: MY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            privileged: true
          resources:
            {{- toYaml $policy.resources | nindent 12 }}
          volumeMounts:
            - { name: bpf, mountPath: /sys/fs/bpf }
            - { name: cni-programs, mountPath: /host/opt/cni/bin }
            - { name: aws-node, mountPath: /var/run/aws-node }
            - { name: policy-logs, mountPath: /var/log/aws-routed-eni }
        {{- end }}
      volumes:
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: sysctls, hostPath: { path: /proc/sys/net, type: Directory } }
        - { name: cni-programs, hostPath: { path: /opt/cni/bin, type: DirectoryOrCreate } }
        - { name: cni-configs, hostPath: { path: /etc/cni/net.d, type: DirectoryOrCreate } }
        - { name: run, hostPath: { path: /run/eniac, type: DirectoryOrCreate } }
        - { name: state, hostPath: { path: /var/lib/eniac, type: DirectoryOrCreate } }
        - { name: aws-node, hostPath: { path: /var/run/aws-node, type: DirectoryOrCreate } }
        - { name: xtables-lock, hostPath: { path: /run/xtables.lock, type: FileOrCreate } }
        - { name: pod-resources, hostPath: { path: {{ printf "%s/pod-resources" (.Values.kubeletRoot | default "/var/lib/kubelet") | clean | quote }}, type: DirectoryOrCreate } }
        {{- if $hasPolicyAgent }}
        - { name: policy-logs, hostPath: { path: /var/log/aws-routed-eni, type: DirectoryOrCreate } }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
