# A broker, a ledger, two controllers and a supervised pool on one machine. See docs/guides/operating.md.
#
#   (umask 077; for use in NATS HTTP; do echo "LEASEHOLD_${use}_TOKEN=$(openssl rand -hex 32)"; done > .env)
#   docker compose up --build --wait
name: leasehold

x-connection: &connection
  LEASEHOLD_NATS_URL: nats://nats:4222
  LEASEHOLD_NATS_TOKEN: ${LEASEHOLD_NATS_TOKEN:?set it in .env to the output of openssl rand -hex 32}

x-leasehold: &leasehold
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Exceeds the supervisor's 25 s shutdown timeout and the controller's 20 s append timeout.
  stop_grace_period: 30s

x-healthcheck-defaults: &healthcheck-defaults
  interval: 10s
  timeout: 8s
  retries: 3
  start_period: 60s

x-controller: &controller
  <<: *leasehold
  command: [serve, --relay, --host, 0.0.0.0, --port, "8470"]
  environment:
    <<: *connection
    LEASEHOLD_LEDGER: esdb://kurrentdb:2113?tls=false
    LEASEHOLD_HTTP_TOKEN: ${LEASEHOLD_HTTP_TOKEN:?set it in .env to the output of openssl rand -hex 32}
  networks: [broker, ledger]
  depends_on:
    nats: { condition: service_healthy }
    kurrentdb: { condition: service_healthy }
  healthcheck:
    <<: *healthcheck-defaults
    # The image has neither curl nor wget.
    test: [CMD, node, -e, 'fetch("http://127.0.0.1:8470/readyz").then(({ ok }) => process.exit(ok ? 0 : 1))']

services:
  nats:
    image: nats:2.15-alpine
    restart: unless-stopped
    command: [--config, /etc/nats/leasehold.conf]
    configs:
      - { source: nats, target: /etc/nats/leasehold.conf }
    ports: ["127.0.0.1:4222:4222"]
    networks: [broker]
    volumes: ["nats:/data"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  # Insecure mode has no authentication, so no port is published, and only the controllers share its network.
  kurrentdb:
    image: kurrentplatform/kurrentdb:26.2
    restart: unless-stopped
    environment:
      KURRENTDB_INSECURE: "true"
      KURRENTDB_TELEMETRY_OPTOUT: "true"
    networks: [ledger]
    volumes: ["ledger:/var/lib/kurrentdb"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, curl, -fsS, "http://127.0.0.1:2113/health/live"]

  controller-1:
    <<: *controller
    hostname: controller-1
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["controller-1:/data"]

  controller-2:
    <<: *controller
    hostname: controller-2
    ports: ["127.0.0.1:8471:8470"]
    volumes: ["controller-2:/data"]

  pool:
    <<: *leasehold
    command: [run, /app/pool.mjs, --pool, etl, --min, "2", --max, "8"]
    environment: *connection
    networks: [broker]
    volumes: ["./examples/compose:/app:ro"]
    depends_on:
      controller-1: { condition: service_healthy }
      controller-2: { condition: service_healthy }
    healthcheck:
      <<: *healthcheck-defaults
      # Passes if at least one member is idle or leased.
      test: [CMD-SHELL, 'leasehold members --pool etl --json | grep -Eq ''"status": "(idle|leased)"''']

configs:
  nats:
    content: |
      authorization { token: "${LEASEHOLD_NATS_TOKEN}" }
      jetstream { store_dir: /data }
      http: "127.0.0.1:8222"

networks:
  broker:
  ledger:
    internal: true

volumes:
  nats:
  ledger:
  controller-1:
  controller-2:
