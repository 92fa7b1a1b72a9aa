{{- $servers := .Values.servers }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "batchserver.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int $servers.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "batchserver.selector" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  minReadySeconds: {{ int $servers.minReadySeconds }}
  progressDeadlineSeconds: {{ add 1800 $servers.minReadySeconds }}
  template:
    {{- include "batchserver.pod" (dict "root" . "component" "server" "settings" $servers "image" .Values.image) | nindent 4 }}
          args:
            - {{ include "batchserver.tag" . }}
            - --workers=$(REQUESTED_CORES)
            {{- include "batchserver.configArguments" . | nindent 12 }}
            - server.host=0.0.0.0
            - server.port=50051
            - server.status_port=8080
            - server.log_format=json
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: status, containerPort: 8080}
          # The kubelet's gRPC probes cannot use TLS, but its HTTP probes can.
          startupProbe:
            httpGet: {scheme: HTTPS, port: status, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {scheme: HTTPS, port: status, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          # This waits for three minutes, because a server replaces its dead or stuck workers by itself.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: status, path: /livez}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 9
      terminationGracePeriodSeconds: {{ int $servers.terminationGracePeriodSeconds }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "batchserver.selector" . | nindent 14 }}
---
# The Service is headless: loaders resolve its name to every pod, and spread their requests themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "batchserver.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Loaders then learn of a pod while it starts, and can show its progress.
  publishNotReadyAddresses: true
  selector:
    {{- include "batchserver.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: status, port: 8080, targetPort: status}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ quote .Release.Name }}
  labels:
    {{- include "batchserver.labels" . | nindent 4 }}
spec:
  maxUnavailable: 25%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "batchserver.selector" . | nindent 6 }}
