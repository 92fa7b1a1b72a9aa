# Headless: clients resolve the name to every pod, and spread their requests themselves.
apiVersion: v1
kind: Service
metadata: {name: batchserver}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # so that a waiting trainer can show the indexing's progress
  selector: {app.kubernetes.io/name: batchserver}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: status, port: 8080, targetPort: status}
