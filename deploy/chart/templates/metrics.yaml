apiVersion: v1
kind: Service
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-metrics") | nindent 2 }}
    app.kubernetes.io/component: agent
spec:
  clusterIP: None
  # An agent that is not ready is the one to hear about.
  publishNotReadyAddresses: true
  selector:
    {{- include "evalguard.component" "agent" | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
{{- if .Values.metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "evalguard.metadata" (list . "evalguard") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "evalguard.component" "agent" | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "evalguard.metadata" (list . "evalguard") | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
