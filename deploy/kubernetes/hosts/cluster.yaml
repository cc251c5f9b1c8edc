# Members find the server by this name, and must do so before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: yoke-cluster
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: yoke
    app.kubernetes.io/component: server
---
# NCCL's traffic is not encrypted, so other pods may reach only the APIs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: yoke-cluster
spec:
  podSelector: &yoke
    matchLabels: {app.kubernetes.io/name: yoke}
  ingress:
    - from: [{podSelector: *yoke}]
    - ports: [{port: http}, {port: grpc}]
