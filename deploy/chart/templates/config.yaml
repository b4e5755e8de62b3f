apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-config") | nindent 2 }}
data:
  agent.toml: |
    {{- include "evalguard.config" . | nindent 4 }}
{{- if not .Values.policiesConfigMap }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-policies") | nindent 2 }}
{{- $files := dict }}
{{- range $name, $text := .Values.policies }}{{ $_ := set $files (printf "%s.toml" $name) $text }}{{ end }}
data:
  {{- toYaml $files | nindent 2 }}
{{- end }}
