apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
---
# The webhook's certificate and key. The first replica to start makes them.
apiVersion: v1
kind: Secret
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [evalguard-admission], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: evalguard-admission}
subjects:
  - {kind: ServiceAccount, name: evalguard-admission, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: evalguard-admission
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [evalguard-admission]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: evalguard-admission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: evalguard-admission}
subjects:
  - {kind: ServiceAccount, name: evalguard-admission, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
spec:
  selector:
    {{- include "evalguard.component" "admission" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
spec:
  replicas: {{ .Values.admission.replicas }}
  selector:
    matchLabels:
      {{- include "evalguard.component" "admission" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "evalguard.component" "admission" | nindent 8 }}
      annotations:
        evalguard.config: {{ include "evalguard.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: evalguard-admission
      hostNetwork: {{ .Values.admission.hostNetwork }}
      priorityClassName: {{ .Values.admission.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.admission.nodeSelector }}
      tolerations: {{ toJson .Values.admission.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "evalguard.component" "admission" | nindent 14 }}
      containers:
        - name: admission
          {{- include "evalguard.image" . | nindent 10 }}
          command:
            - evalguard
            - kubernetes
            - admit
            - --config=/etc/evalguard/config/agent.toml
            - --name=evalguard-admission
            - "--listen={{ .Values.admission.address }}:{{ .Values.admission.port }}"
          ports:
            - {name: https, containerPort: {{ .Values.admission.port }}}
          startupProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 120}
          readinessProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {scheme: HTTPS, path: /healthz, port: https}, periodSeconds: 10, timeoutSeconds: 5}
          # It answers until the API server has stopped asking it.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          resources: {{ toJson .Values.admission.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            {{- include "evalguard.configMounts" . | nindent 12 }}
      volumes:
        {{- include "evalguard.configVolumes" . | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "evalguard.metadata" (list . "evalguard-admission") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "evalguard.component" "admission" | nindent 6 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: evalguard-admission
webhooks:
  {{- include "evalguard.webhooks" (list . "mutate") | trim | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: evalguard-admission
webhooks:
  {{- include "evalguard.webhooks" (list . "validate") | trim | nindent 2 }}
