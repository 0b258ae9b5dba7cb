# A team's tracking server, and workers that report to it. docs/containers.md explains docker/.env.
name: warplab

x-warplab: &warplab
  image: &image ${WARPLAB_IMAGE:?set it in docker/.env to the id that warplab docker build prints}
  pull_policy: never

# libpq reads the password from here, so no URL, log or process list shows it.
x-password: &password
  PGPASSWORD: &secret ${POSTGRES_PASSWORD:?choose one and set it in docker/.env}

x-studies: &studies
  WARPLAB_STORAGE: postgresql+psycopg://warplab@postgres/optuna

x-runs: &runs
  MLFLOW_TRACKING_URI: http://mlflow:5000
  WARPLAB_IMAGE_ID: *image
  WARPLAB_CACHE: /project/.warplab_cache
  HF_HUB_CACHE: /project/.warplab_cache/hub

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 60s

x-worker: &worker
  <<: *warplab
  user: ${WARPLAB_USER:?set it in docker/.env to your uid:gid, so that you own the results}
  volumes:
    - ${WARPLAB_PROJECT:-..}:/project
  shm_size: 2g
  stop_grace_period: 1m

services:
  postgres:
    image: docker.io/library/postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: warplab
      POSTGRES_PASSWORD: *secret
      POSTGRES_DB: mlflow
    configs:
      - source: optuna-database
        target: /docker-entrypoint-initdb.d/optuna.sql
    volumes:
      - databases:/var/lib/postgresql/data
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      <<: *health
      # Over TCP, because the server that runs the first-start scripts listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=warplab, --dbname=optuna]

  mlflow:
    <<: *warplab
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --backend-store-uri=postgresql+psycopg://warplab@postgres/mlflow
      - --artifacts-destination=/artifacts
      - --host=0.0.0.0
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
      - --workers=1
    environment:
      <<: *password
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"  # its many helper processes serve only LLM jobs
    volumes:
      - artifacts:/artifacts
    ports:
      - 127.0.0.1:${MLFLOW_PORT:-5000}:5000
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  dashboard:
    <<: *warplab
    restart: unless-stopped
    # Create the tables first: the dashboard does not, and concurrent workers would race to.
    command:
      - sh
      - -c
      - >-
        python -c "import optuna, sys; optuna.storages.RDBStorage(sys.argv[1])" "$$WARPLAB_STORAGE"
        && exec optuna-dashboard --host=0.0.0.0 --quiet "$$WARPLAB_STORAGE"
    environment:
      <<: [*password, *studies]
    ports:
      - 127.0.0.1:${DASHBOARD_PORT:-8080}:8080
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/api/studies')"]

  trainer:
    <<: *worker
    profiles: [train]
    command: [dvc, repro]
    environment: *runs
    depends_on:
      mlflow: {condition: service_healthy}

  tuner:
    <<: *worker
    profiles: [tune]
    # A shell, because each replica needs an --out of its own and only its host name differs.
    command:
      - sh
      - -c
      - >-
        exec warplab tune --data "$$DATA" --out "runs/workers/$$STUDY-$$(hostname)"
        --trials "$$TRIALS" --study "$$STUDY" --storage "$$WARPLAB_STORAGE"
    environment:
      <<: [*password, *studies, *runs]
      DATA: ${WARPLAB_DATA:-data/prepared}
      STUDY: ${WARPLAB_STUDY:-team}
      TRIALS: ${WARPLAB_TRIALS:-20}
    depends_on:
      mlflow: {condition: service_healthy}
      dashboard: {condition: service_healthy}

configs:
  optuna-database:
    content: CREATE DATABASE optuna;  # Optuna and MLflow cannot share one

volumes:
  databases:
  artifacts:
