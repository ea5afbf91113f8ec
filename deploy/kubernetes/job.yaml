# One fit on the Dask operator, which removes the cluster afterwards.
# Set the image and the store's URL, and apply network-policy.yaml first.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: eadrm-fit
spec:
  job:
    spec:
      # The operator frees the cluster only once this pod has succeeded or failed, so it must be able to fail.
      # After a failure, delete the job and apply it again: the fit resumes.
      restartPolicy: Never
      activeDeadlineSeconds: 86400 # also ends a driver that never gets a worker; raise it for a longer fit
      automountServiceAccountToken: false
      containers:
        - name: driver
          image: &image registry.example.org/eadrm:0.3.0
          args: [eadrm, fit, "s3://screens/screen.zarr", --scheduler, "$(DASK_SCHEDULER_ADDRESS)"]
          env:
            # The operator starts this pod together with the scheduler, which may first wait for a node or the image.
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 15m }
          envFrom: &credentials
            - secretRef:
                name: eadrm-object-store
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --dashboard-address, ":8787"]
              env:
                # The operator scales down through the HTTP API, which Dask does not serve by default.
                - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
                  value: >-
                    ["distributed.http.scheduler.api", "distributed.http.scheduler.info",
                    "distributed.http.scheduler.json", "distributed.http.scheduler.prometheus",
                    "distributed.http.health", "distributed.http.statics"]
              ports:
                - { name: tcp-comm, containerPort: 8786 }
                - { name: http-dashboard, containerPort: 8787 }
              readinessProbe:
                tcpSocket: { port: tcp-comm }
              resources:
                requests: { cpu: "1", memory: 2Gi }
              securityContext: *unprivileged
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: eadrm-fit
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
            - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
      worker:
        replicas: 8
        spec:
          automountServiceAccountToken: false
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=4GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              envFrom: *credentials
              resources:
                requests: { cpu: "4", memory: 4Gi }
                limits: { memory: 4Gi }
              securityContext: *unprivileged
