# A StatefulSet, so that each pod keeps its downloaded model, and an update frees a pod's GPUs before
# its successor asks for them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: yoke
spec:
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: yoke
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: yoke
          image: yoke
          args: [serve, --config, /etc/yoke/yoke.conf]
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
          resources:
            limits:
              nvidia.com/gpu: 2
              # Yoke sizes its pools of experts to this.
              memory: 64Gi
            requests:
              cpu: 8
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # /health also fails while Yoke loads or replaces its workers, which a restart would only
          # prolong. The page at / is always served.
          livenessProbe:
            httpGet: {path: /, port: http}
            timeoutSeconds: 10
            failureThreshold: 9
          # Yoke refuses new requests from SIGTERM on, so the Service must drop the pod first.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: settings, mountPath: /etc/yoke}
            - {name: keys, mountPath: /run/secrets/yoke}
            - {name: models, mountPath: /var/lib/yoke}
            - {name: sockets, mountPath: /tmp}
            - {name: nccl, mountPath: /dev/shm}
      volumes:
        - {name: settings, configMap: {name: yoke}}
        - {name: keys, secret: {secretName: yoke, defaultMode: 0440}}
        - {name: sockets, emptyDir: {}}
        - {name: nccl, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
