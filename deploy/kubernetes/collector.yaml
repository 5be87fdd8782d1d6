apiVersion: v1
kind: Service
metadata:
  name: gradvitals
  labels: { app.kubernetes.io/name: gradvitals }
spec:
  clusterIP: None # agents choose their shard by name
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: gradvitals }
  ports:
    - { name: agents, port: 5557, targetPort: agents }
    - { name: http, port: 9557, targetPort: http }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gradvitals
spec:
  serviceName: gradvitals
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: gradvitals }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gradvitals }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: collector
          image: gradvitals
          env:
            - name: POD
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          args:
            - --token-file=/run/secrets/gradvitals/token
            - --public-url=http://$(POD).gradvitals:9557 # or the shard's address at your ingress
          ports:
            - { name: agents, containerPort: 5557 }
            - { name: http, containerPort: 9557 }
          startupProbe: # it checks the whole store first
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/gradvitals }
            - { name: secret, mountPath: /run/secrets/gradvitals, readOnly: true }
      volumes:
        - name: secret
          secret: { secretName: gradvitals }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce] # a block device: SQLite must not be on NFS
        resources:
          requests: { storage: 5Gi }
