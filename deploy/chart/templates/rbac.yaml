{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "eniac.serviceAccount" . }}
  labels:
    {{- include "eniac.labels" . | nindent 4 }}
  namespace: {{ .Release.Namespace }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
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
  {{- if include "eniac.isOn" .Values.env.ANNOTATE_POD_IP }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
  {{- if include "eniac.isOn" .Values.env.ENABLE_POD_ENI }}
  - apiGroups: [vpcresources.k8s.aws]
    resources: [cninodes]
    verbs: [get, patch]
  {{- end }}
  {{- if .Values.networkPolicyAgent.enabled }}
  # What aws-node's role grants the policy agent.
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.aws]
    resources: [policyendpoints, clusterpolicyendpoints]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.aws]
    resources: [policyendpoints/status, clusterpolicyendpoints/status]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "eniac.serviceAccount" . }}
    namespace: {{ .Release.Namespace }}
