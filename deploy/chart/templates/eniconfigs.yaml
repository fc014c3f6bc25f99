{{- range $name, $config := .Values.eniConfigs }}
---
apiVersion: crd.k8s.amazonaws.com/v1alpha1
kind: ENIConfig
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "eniac.labels" $ | nindent 4 }}
  annotations:
    # aws-node needs it too, once it has the nodes back.
    helm.sh/resource-policy: keep
    {{- with $config.extraSubnets }}
    eniac.io/extra-subnets: {{ join "," . | quote }}
    {{- end }}
    {{- with $config.snat }}
    eniac.io/snat: {{ join "," . | quote }}
    {{- end }}
spec:
  subnet: {{ $config.subnet | quote }}
  {{- with $config.securityGroups }}
  securityGroups: {{ toJson . }}
  {{- end }}
{{- end }}
