# The image that `berth image push` makes: the executable and the libraries that it was linked against, and nothing else.
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package berth && target/release/berth image export /image

FROM scratch AS files
COPY --from=build /image /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532

FROM files AS amd64
ENTRYPOINT ["/berth/lib/ld-linux-x86-64.so.2", "--library-path", "/berth/lib", "/berth/berth"]

FROM files AS arm64
ENTRYPOINT ["/berth/lib/ld-linux-aarch64.so.1", "--library-path", "/berth/lib", "/berth/berth"]

FROM ${TARGETARCH}
