# gcloud builds submit --substitutions _REGION=us-central1,_REPOSITORY=resnet-trainer
#
# Tags use BUILD_ID, since a manual submit has no SHORT_SHA.
substitutions:
  _REGION: us-central1
  _REPOSITORY: resnet-trainer

steps:
  - id: build-cpu
    name: gcr.io/cloud-builders/docker
    args: &build
      - -ceu
      - |
        image=${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer
        docker build --build-arg ACCELERATOR=$$ACCELERATOR \
          --tag $$image:$$ACCELERATOR --tag $$image:$$ACCELERATOR-$BUILD_ID .
        IMAGE=$$image:$$ACCELERATOR bash tests/container/image_test.sh $$ACCELERATOR
    entrypoint: bash
    env: [ACCELERATOR=cpu]
    waitFor: ["-"]
  - id: build-gpu
    name: gcr.io/cloud-builders/docker
    args: *build
    entrypoint: bash
    env: [ACCELERATOR=gpu]
    waitFor: ["-"]
  - id: build-tpu
    name: gcr.io/cloud-builders/docker
    args: *build
    entrypoint: bash
    env: [ACCELERATOR=tpu]
    waitFor: ["-"]

# Pushed only if every step passed.
images:
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:cpu
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:cpu-$BUILD_ID
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:gpu
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:gpu-$BUILD_ID
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:tpu
  - ${_REGION}-docker.pkg.dev/$PROJECT_ID/${_REPOSITORY}/resnet-trainer:tpu-$BUILD_ID

options:
  machineType: E2_HIGHCPU_8
  diskSizeGb: 200
  logging: CLOUD_LOGGING_ONLY
  env: [DOCKER_BUILDKIT=1]

timeout: 3600s
