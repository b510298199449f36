# puna, with Open WebUI in front of it: docker compose -f deploy/compose.yaml up -d
name: puna

services:
  puna:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    ports:
      - 127.0.0.1:11434:11434
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      PUNA_ALLOWED_HOSTS: ${PUNA_ALLOWED_HOSTS:-}
    volumes:
      - models:/var/lib/puna

  open-webui:
    image: ghcr.io/open-webui/open-webui:main
    restart: unless-stopped
    depends_on:
      puna:
        condition: service_healthy
    ports:
      - 127.0.0.1:3000:8080
    environment:
      OLLAMA_BASE_URL: http://puna:11434
      ENABLE_OPENAI_API: "false"
    volumes:
      - open-webui:/app/backend/data

volumes:
  models:
  open-webui:
