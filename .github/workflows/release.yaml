name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  TAG: ${{ github.ref_name }}

jobs:
  command:
    strategy:
      matrix:
        include:
          # The oldest runners, so that the command needs no newer C library than it must.
          - {runner: ubuntu-22.04, platform: linux-amd64}
          - {runner: ubuntu-22.04-arm, platform: linux-arm64}
          - {runner: macos-15-intel, platform: darwin-amd64}
          - {runner: macos-15, platform: darwin-arm64}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal && cargo +1.95 build --release --locked --package berth
      - name: Check that the tag is the version
        run: test "$(target/release/berth --version)" = "berth ${TAG#v}"
      - run: tar -czf "berth-$TAG-${{ matrix.platform }}.tar.gz" LICENSE -C target/release berth
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: berth-*.tar.gz

  image:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, architecture: amd64}
          - {runner: ubuntu-24.04-arm, architecture: arm64}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: docker build --push --tag "ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/berth:$TAG-${{ matrix.architecture }}" .

  publish:
    needs: [command, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: assets
          merge-multiple: true
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Name both architectures as one image, and push the workers' images beside it
        run: |
          registry="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
          docker buildx imagetools create --tag "$registry/berth:$TAG" "$registry/berth:$TAG-amd64" "$registry/berth:$TAG-arm64"
          sudo apt-get update && sudo apt-get install --yes mmdebstrap debian-archive-keyring
          tar -xzf "assets/berth-$TAG-linux-amd64.tar.gz" berth
          tar -xzOf "assets/berth-$TAG-linux-arm64.tar.gz" berth >berth-arm64
          ./berth image push "$registry" --executable berth-arm64 >pushed
          grep /berth-node: pushed | while read -r image; do
            docker buildx imagetools create --tag "${image%%-"${TAG#v}"-*}-$TAG" "$image"
          done
      - name: Add the chart and clusterctl's files, and release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package charts/berth --destination assets
          ./berth cluster-api providers
          cp providers/control-plane-berth/*/*-components.yaml providers/infrastructure-berth/*/* assets
          (cd assets && sha256sum -- *) >SHA256SUMS
          gh release create "$TAG" --generate-notes SHA256SUMS assets/*
