# docker build --target train -t longtail .    Every command, on the CPU.
# docker build -t longtail-serve .             The server alone, without torch. Both reach S3 and Redis.

FROM python:3.11-bookworm AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /dist /source

FROM python:3.11-slim-bookworm AS base
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 1000 longtail
ENV PIP_NO_CACHE_DIR=1
COPY --from=build /dist /source/pyproject.toml /source/constraints.txt /dist/
WORKDIR /home/longtail
ENTRYPOINT ["longtail"]

FROM base AS train
RUN pip install -c /dist/constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu \
    /dist/*.whl redis s3fs
USER 1000

FROM base AS serve
RUN pip install 'pip>=25.1' && pip install --group /dist/pyproject.toml:serve && pip install --no-deps /dist/*.whl
USER 1000
EXPOSE 8000 8001
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
