{{- /* The checks that values.schema.json cannot express, or whose message should give the fix. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,44}$" .Release.Name) }}
{{- fail "the release's name becomes a Service's name, so it must start with a letter and have at most 45 lower-case letters, digits and hyphens" }}
{{- end }}
{{- if not .Values.image }}
{{- fail "image: give the image that you built from deploy/Dockerfile, with --set image=REGISTRY/batchserver:TAG" }}
{{- end }}
{{- if not (contains "datasets" .Values.config) }}
{{- fail "config: give the text of a config that has a `datasets` key, with --set-file config=FILE" }}
{{- end }}
{{- if gt (len .Values.config) 200000 }}
{{- fail "config: it may have at most 200,000 bytes; move long lists to files beside the data" }}
{{- end }}
{{- if and .Values.index.url .Values.index.claim }}
{{- fail "index.url and index.claim are both set; remove one of them" }}
{{- end }}
{{- $autoscaling := .Values.autoscaling }}
{{- if and $autoscaling.enabled (lt (int $autoscaling.maxReplicas) (int .Values.servers.replicas)) }}
{{- fail "autoscaling.maxReplicas must be at least servers.replicas" }}
{{- end }}
{{- if and .Values.monitoring.alerts (not .Values.monitoring.podMonitor) }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, whose labels its queries select" }}
{{- end }}
{{- $claims := list }}
{{- range $key := list "data" "index" "prepare" }}
{{- with (get $.Values $key).claim }}
{{- if has . $claims }}
{{- fail (printf "%s.claim: a pod cannot mount the claim %s twice; give each key its own claim" $key .) }}
{{- end }}
{{- $claims = append $claims . }}
{{- end }}
{{- end }}

{{- /*
A pod whose claim or Secret is missing would wait until Helm's timeout. Every namespace has the ConfigMap
kube-root-ca.crt, so finding it shows that there is a cluster to ask, which `helm template` does not have.
*/}}
{{- define "batchserver.requireExisting" }}
{{- if and .name (not (lookup "v1" .kind .namespace .name)) }}
{{- fail (printf "%s: the namespace %s has no %s named %s; create it, or correct the name" .key .namespace .kind .name) }}
{{- end }}
{{- end }}
{{- if lookup "v1" "ConfigMap" .Release.Namespace "kube-root-ca.crt" }}
{{- $claim := dict "kind" "PersistentVolumeClaim" "namespace" .Release.Namespace }}
{{- $secret := dict "kind" "Secret" "namespace" .Release.Namespace }}
{{- range $key := list "data" "index" "prepare" }}
{{- include "batchserver.requireExisting" (merge (dict "key" (print $key ".claim") "name" (get $.Values $key).claim) $claim) }}
{{- end }}
{{- range .Values.envSecrets }}
{{- include "batchserver.requireExisting" (merge (dict "key" "envSecrets" "name" .) $secret) }}
{{- end }}
{{- include "batchserver.requireExisting" (merge (dict "key" "credentials.secret" "name" .Values.credentials.secret) $secret) }}
{{- end }}
