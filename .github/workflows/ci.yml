name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  kurrentdb:
    name: All checks, with a real KurrentDB and the current nats-server
    runs-on: ubuntu-26.04
    timeout-minutes: 30
    services:
      kurrentdb:
        image: kurrentplatform/kurrentdb:26.2
        env:
          KURRENTDB_INSECURE: "true"
          KURRENTDB_TELEMETRY_OPTOUT: "true"
        ports: ["127.0.0.1:2113:2113"]
        options: >-
          --health-cmd "curl -fsS http://127.0.0.1:2113/health/live"
          --health-interval 2s --health-retries 60
    env:
      LEASEHOLD_TEST_ESDB_URL: esdb://127.0.0.1:2113?tls=false
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: actions/setup-node@v7
        with: { node-version: 26, cache: npm }
      - name: Install the compose file's nats-server, since the distribution's is too old for some tests
        run: sudo docker cp "$(docker create nats:2.15-alpine):/usr/local/bin/nats-server" /usr/local/bin/
      - run: .ci/run

  compose:
    name: The deployment runs work, and survives the loss of a controller
    runs-on: ubuntu-26.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - run: for use in NATS HTTP; do echo "LEASEHOLD_${use}_TOKEN=$(openssl rand -hex 32)"; done > .env
      - run: docker compose up --build --wait
      - name: Submit work with each controller stopped in turn
        run: |
          for controller in controller-1 controller-2; do
            docker compose stop "$controller"
            docker compose exec -T pool leasehold submit --pipeline echo --tenant acme --wait
            docker compose up --wait "$controller"
          done
      - if: failure()
        run: docker compose logs
