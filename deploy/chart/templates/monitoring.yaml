{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.prometheusRule.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
  namespace: {{ .Release.Namespace }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "eniac.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.dashboard.labels }}
    {{ $name }}: {{ $value | quote }}
    {{- end }}
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace }}
data:
  eniac.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
