{{- $secrets := .Values.secrets -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "evalguard.metadata" (list . "evalguard") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evalguard
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evalguard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: evalguard}
subjects:
  - {kind: ServiceAccount, name: evalguard, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "evalguard.metadata" (list . "evalguard") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "evalguard.component" "agent" | nindent 6 }}
  updateStrategy:
    # A node has one agent at a time. Between two, the kernel keeps its pods restricted.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ ternary "100%" .Values.agent.maxUnavailable .Values.uninstall }}
  template:
    metadata:
      labels:
        {{- include "evalguard.component" "agent" | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "evalguard.config" (include "evalguard.config" . | sha256sum)) .Values.agent.annotations) | nindent 8 }}
    spec:
      serviceAccountName: evalguard
      # It must know the node's addresses and processes, and asks the cluster's DNS for its pods.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: {{ .Values.agent.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      affinity: {{ toJson .Values.agent.affinity }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: agent
          {{- include "evalguard.image" . | nindent 10 }}
          {{- if .Values.uninstall }}
          command: [evalguard, kubernetes, clean, --config=/etc/evalguard/config/agent.toml, "--then-listen={{ .Values.metrics.address }}:{{ .Values.metrics.port }}"]
          readinessProbe: {tcpSocket: {port: metrics}, periodSeconds: 1}
          {{- else }}
          command: [evalguard, agent, --config=/etc/evalguard/config/agent.toml, "--metrics={{ .Values.metrics.address }}:{{ .Values.metrics.port }}"]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          env:
            - {name: EVALGUARD_STATE_DIR, value: {{ .Values.node.stateDir | quote }}}
            {{- if $secrets.signingKey }}
            - {name: EVALGUARD_LOG_KEY, value: /etc/evalguard/signing/log.key}
            {{- end }}
            {{- if $secrets.shipping }}
            - {name: EVALGUARD_SHIP_CONFIG, value: /etc/evalguard/shipping/ship.toml}
            {{- end }}
            {{- if .Values.upstreamRoots }}
            - {name: SSL_CERT_FILE, value: /etc/evalguard/roots/ca.crt}
            {{- end }}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          resources: {{ toJson .Values.agent.resources }}
          # Only a privileged container shares the node's cgroup namespace.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            {{- include "evalguard.configMounts" . | nindent 12 }}
            {{- range $name, $secret := dict "credentials" $secrets.credentials "signing" $secrets.signingKey "shipping" $secrets.shipping "roots" .Values.upstreamRoots }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /etc/evalguard/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            # These have the same paths as on the node, because the runtime is told some of them.
            - {name: state, mountPath: {{ .Values.node.stateDir | quote }}}
            - {name: seccomp, mountPath: {{ printf "%s/seccomp/evalguard" .Values.node.kubeletDir | quote }}}
            - {name: nri, mountPath: {{ dir .Values.node.nriSocket | quote }}}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            - {name: bpf, mountPath: /sys/fs/bpf}
      volumes:
        {{- include "evalguard.configVolumes" . | nindent 8 }}
        {{- range $name, $secret := dict "credentials" $secrets.credentials "signing" $secrets.signingKey "shipping" $secrets.shipping }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ $secret | quote }}, defaultMode: 256}}
        {{- end }}
        {{- end }}
        {{- with .Values.upstreamRoots }}
        - {name: roots, configMap: {name: {{ quote . }}}}
        {{- end }}
        - {name: state, hostPath: {path: {{ .Values.node.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: seccomp, hostPath: {path: {{ printf "%s/seccomp/evalguard" .Values.node.kubeletDir | quote }}, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: {{ dir .Values.node.nriSocket | quote }}, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
