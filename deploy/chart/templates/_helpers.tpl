{{- define "eniac.labels" -}}
app.kubernetes.io/name: eniac
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "eniac.metadata" -}}
name: {{ .Release.Name }}
labels:
  {{- include "eniac.labels" . | nindent 2 }}
{{- end }}

{{/* A variable's value. Helm reads a number in a file as a float, and would print a million as 1e+06. */}}
{{- define "eniac.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}

{{/* Not empty for a value that eniac reads as true. */}}
{{- define "eniac.isOn" -}}
{{- if has (toString . | lower) (list "true" "t" "1") }}on{{ end -}}
{{- end }}
