{{/* Names are fixed, since a node has one agent. */}}

{{- define "evalguard.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  app.kubernetes.io/name: evalguard
{{- end }}

{{- define "evalguard.component" -}}
app.kubernetes.io/name: evalguard
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "evalguard.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "evalguard.config" -}}
version = 1
policy_dir = "/etc/evalguard/policies"

[kubernetes]
namespaces = {{ toJson (.Values.namespaces | default list) }}
host_paths = {{ toJson (.Values.hostPaths | default list) }}
kubelet_dir = {{ toJson .Values.node.kubeletDir }}
nri_socket = {{ toJson .Values.node.nriSocket }}
{{- range .Values.rules }}
{{- if has .namespace (list $.Release.Namespace "kube-system") }}
{{- fail (printf "a rule may not name %s: its pods must start while evalguard is down" .namespace) }}
{{- end }}

[[kubernetes.rule]]
namespace = {{ toJson .namespace }}
policy = {{ toJson .policy }}
{{- range $key, $value := .labels }}
labels.{{ toJson $key }} = {{ toJson (toString $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "evalguard.configMounts" -}}
- {name: config, mountPath: /etc/evalguard/config, readOnly: true}
- {name: policies, mountPath: /etc/evalguard/policies, readOnly: true}
{{- end }}

{{- define "evalguard.configVolumes" -}}
- {name: config, configMap: {name: evalguard-config}}
- {name: policies, configMap: {name: {{ .Values.policiesConfigMap | default "evalguard-policies" | quote }}}}
{{- end }}

{{/*
The webhooks of one step. They are asked only about pods with the label and pods in a rule's
namespace, so that no other pod depends on them.
*/}}
{{- define "evalguard.webhooks" -}}
{{- $root := index . 0 }}
{{- $step := index . 1 }}
{{- $ruled := list }}
{{- range $root.Values.rules }}{{ $ruled = append $ruled .namespace | uniq }}{{ end }}
{{- range $scope := ternary (list "labelled") (list "labelled" "ruled") (empty $ruled) }}
- name: {{ $scope }}.{{ $step }}.evalguard.internal
  admissionReviewVersions: [v1]
  sideEffects: None
  failurePolicy: Fail
  clientConfig:
    # The webhook adds its own caBundle.
    service: {name: evalguard-admission, namespace: {{ $root.Release.Namespace | quote }}, path: /{{ $step }}}
  {{- if eq $scope "labelled" }}
  objectSelector:
    matchExpressions: [{key: evalguard.policy, operator: Exists}]
  {{- end }}
  {{- if $ruled }}
  namespaceSelector:
    matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: {{ ternary "In" "NotIn" (eq $scope "ruled") }}
        values: {{ toJson $ruled }}
  {{- end }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  {{- if eq $step "mutate" }}
  # Again after another webhook has added a container.
  reinvocationPolicy: IfNeeded
  {{- else }}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  # Status, finalizers and deletion go on while the webhook is down.
  matchConditions:
    - name: changes-what-evalguard-reads
      expression: >-
        oldObject == null
        || object.spec.?ephemeralContainers != oldObject.spec.?ephemeralContainers
        || object.metadata.?labels != oldObject.metadata.?labels
        || object.metadata.?annotations[?'evalguard.admitted'] != oldObject.metadata.?annotations[?'evalguard.admitted']
  {{- end }}
{{- end }}
{{- end }}
