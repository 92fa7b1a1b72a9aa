apiVersion: apps/v1
kind: Deployment
metadata: {name: batchserver}
spec:
  template:
    spec:
      containers:
        - name: batchserver
          # Kubelet's gRPC probes do no TLS, but its HTTP probes do.
          startupProbe:
            grpc: null
            httpGet: {scheme: HTTPS, port: status, path: /livez}
          readinessProbe:
            grpc: null
            httpGet: {scheme: HTTPS, port: status, path: /readyz}
          livenessProbe:
            grpc: null
            httpGet: {scheme: HTTPS, port: status, path: /livez}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: batchserver-tls}}
