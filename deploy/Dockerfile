# The router. From the repository's root:
#   docker build --file deploy/Dockerfile --tag warmturn .
# With --build-arg EXTRAS=kubernetes,tracing,worker it can also run built-in workers.
FROM python:3.12-slim AS build
ARG EXTRAS=kubernetes,tracing
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.12-slim
ARG EXTRAS=kubernetes,tracing
# Triton builds its launchers with a C compiler.
RUN case "${EXTRAS}" in *worker*) \
      apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* ;; \
    esac \
    && useradd --uid 10001 --create-home warmturn
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER 10001
EXPOSE 8000
ENTRYPOINT ["warmturn"]
