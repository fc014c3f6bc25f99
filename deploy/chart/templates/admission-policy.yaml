{{- if .Values.admissionPolicy.enabled }}
{{- /* RBAC cannot tie a token to one Node, or to certain fields. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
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
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "eniac.serviceAccount" . }}'
  variables:
    - name: kind
      expression: request.kind.kind
    - name: node
      expression: "variables.kind == 'Pod' ? dyn(object).spec.?nodeName.orValue('') : object.metadata.name"
    {{- range $prefix, $object := dict "new" "dyn(object)" "old" "dyn(oldObject)" }}
    {{- range $name, $path := dict "Metadata" "metadata" "Labels" "metadata.?labels.orValue({})" "Annotations" "metadata.?annotations.orValue({})" "Spec" "?spec.orValue({})" "Status" "?status.orValue({})" }}
    - name: {{ $prefix }}{{ $name }}
      expression: {{ $object }}.{{ $path }}
    {{- end }}
    - name: {{ $prefix }}Taints
      expression: variables.{{ $prefix }}Spec.?taints.orValue([]).filter(it, it.key != 'eniac.io/no-addresses' || it.effect != 'NoSchedule')
    - name: {{ $prefix }}Conditions
      expression: variables.{{ $prefix }}Status.?conditions.orValue([]).filter(it, it.type != 'PodAddressesUnavailable' && !it.type.startsWith('eniac.io/'))
    {{- end }}
  validations:
    - message: eniac may change only what belongs to the node that its pod runs on
      reason: Forbidden
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).all(name, name == variables.node)
    - message: eniac may change only its own labels and annotations
      reason: Forbidden
      expression: >-
        {{ include "eniac.sameExcept" (list "Metadata" "'labels', 'annotations', 'managedFields', 'generation'") }} &&
        {{ include "eniac.sameExcept" (list "Labels" "'vpc.amazonaws.com/has-trunk-attached', 'vpc.amazonaws.com/eniConfig'") }} &&
        {{ include "eniac.sameExcept" (list "Annotations" "'eniac.io/pod-addresses', 'vpc.amazonaws.com/pod-ips'") }}
    - message: eniac may change only its own taint, and a CNINode's features
      reason: Forbidden
      expression: >-
        {{ include "eniac.sameExcept" (list "Spec" "'taints', 'features'") }} &&
        variables.newTaints == variables.oldTaints
    - message: eniac may change only its own conditions
      reason: Forbidden
      expression: >-
        {{ include "eniac.sameExcept" (list "Status" "'conditions'") }} &&
        size(variables.newConditions) == size(variables.oldConditions) &&
        variables.oldConditions.all(it, it in variables.newConditions)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
spec:
  policyName: {{ .Release.Name }}
  validationActions: [Deny]
{{- end }}
