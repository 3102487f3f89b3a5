//! A server and a client in one process, with a proxy between them. It prints the microseconds that the proxy adds.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::figure::median;

pub const GIB: u32 = 4;
const CHUNK: usize = 1 << 20;
const CONNECTIONS: usize = 1000;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

#[derive(clap::Args)]
pub struct Options {
    server: SocketAddr,
    proxy: SocketAddr,
    server_name: String,
    /// Move bytes, and do not time connections
    #[arg(long)]
    bulk: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let hello = berth_net::fuzzing::hello_for(&options.server_name, 4000).context("that is no server name")?;
    let (listener, length) = (TcpListener::bind(options.server)?, hello.len());
    let chunks = if options.bulk { GIB as usize * 1024 } else { 0 };
    std::thread::spawn(move || listener.incoming().try_for_each(|client| answer(client?, length, chunks)));
    let greet = |address| {
        let (began, mut stream) = (Instant::now(), TcpStream::connect(address)?);
        stream.set_read_timeout(PATIENCE)?;
        stream.write_all(&hello).and_then(|()| stream.read_exact(&mut [0]))?;
        io::Result::Ok((stream, began.elapsed().as_secs_f64() * 1e6))
    };
    if options.bulk {
        let mut stream = io::BufReader::with_capacity(CHUNK, greet(options.proxy)?.0);
        ensure!(io::copy(&mut stream, &mut io::sink())? == u64::from(GIB) << 30, "bytes were lost");
        return Ok(());
    }
    let (mut direct, mut proxied) = (Vec::new(), Vec::new());
    for _ in 0..CONNECTIONS {
        direct.push(greet(options.server)?.1);
        proxied.push(greet(options.proxy)?.1);
    }
    println!("{}", median(&proxied) - median(&direct));
    Ok(())
}

fn answer(mut client: TcpStream, hello: usize, chunks: usize) -> io::Result<()> {
    client.set_read_timeout(PATIENCE)?;
    client.read_exact(&mut vec![0; hello]).and_then(|()| client.write_all(&[0]))?;
    let chunk = vec![0; if chunks > 0 { CHUNK } else { 0 }];
    (0..chunks).try_for_each(|_| client.write_all(&chunk))
}
