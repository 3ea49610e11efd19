//! Requests that break the protocol, sent to a real server, which must go on.

use std::io::{Read, Write};
use std::net::TcpStream;

use paceline::checkpoint;
use tonic::Code;

use crate::process::Process;
use crate::raw::*;
use crate::{HANG, MEBI, with_big};

#[test]
fn oversized_and_malformed_requests_are_refused_and_the_server_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::save(&with_big(MEBI).build().unwrap(), folder.path().join("model")).unwrap();
    let mut server = Process::server(folder.path(), "--model model --max-message-bytes 1MiB");
    let address = server.address();
    let (mut raw, a) = (Raw::connect(address), || floats("a", 2));

    assert_status(raw.push(vec![header([floats("big", MEBI)], 1 << 20)]), "too-large", "1048576");
    let typed = |data_type| Tensor { data_type, ..a() };
    let long = "x".repeat(100_000);
    for (messages, words) in [
        (vec![], "does not begin with a header"),
        (vec![chunk(8)], "does not begin with a header"),
        (vec![header([a()], 4), header([a()], 4)], "second header"),
        (vec![header([a()], 7)], "ended after 7 of its 8 bytes"),
        (vec![header([a()], 8), chunk(1)], "more bytes than its header lists"),
        (vec![header([typed(0)], 8)], "expected F32"),
        (vec![header([typed(99)], 8)], "expected F32"),
        (vec![header([typed(DataType::I32.into())], 8)], "expected F32"),
        (vec![header([Tensor { shape: vec![u64::MAX; 3], ..a() }], 8)], "the tensor has 2"),
        (vec![header([floats(&long, 2)], 8)], "xxx"),
    ] {
        assert_status(raw.push(messages), "invalid", words);
    }
    let many = header(vec![floats("big", MEBI); 5000], 0);
    assert_status(raw.push(vec![many]), "invalid", "twice");
    let pull = raw.stub.pull(PullRequest { names: vec!["big".into(); 5000], since: None });
    assert_status(raw.runtime.block_on(pull), "invalid", "twice");

    let pull = raw.stub.pull(PullRequest { names: vec![long; 11], since: None });
    assert_eq!(raw.runtime.block_on(pull).unwrap_err().code(), Code::OutOfRange);

    // A message of another type, whose first field is not a header.
    let mut bare = tonic::client::Grpc::new(raw.channel.clone());
    for (method, code) in [("Push", Code::InvalidArgument), ("Nothing", Code::Unimplemented)] {
        let path = format!("/paceline.v1.ParameterServer/{method}").parse().unwrap();
        let call = async {
            bare.ready().await.unwrap();
            let codec = tonic_prost::ProstCodec::<_, PushResponse>::default();
            bare.unary(tonic::Request::new(LeaveRequest { worker: 1 }), path, codec).await
        };
        assert_eq!(raw.runtime.block_on(call).unwrap_err().code(), code);
    }

    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(HANG)).unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let closed = socket.read_to_end(&mut Vec::new());
    assert!(
        closed.is_ok() || closed.is_err_and(|it| it.kind() == std::io::ErrorKind::ConnectionReset)
    );

    let receipt = raw.push(vec![header([a()], 3), chunk(0), chunk(5)]).unwrap().receipt;
    assert_eq!(receipt.unwrap().version, 1);
}

#[test]
fn a_model_that_claims_more_than_the_limit_is_refused_before_any_allocation() {
    let server = paceline_grpc::Server::builder().start().unwrap();
    let mut raw = Raw::connect(server.address());
    let mut initialize = |tensors: Vec<Tensor>, data: &[u8]| {
        let header = Some(InitializeHeader { tensors });
        let request = InitializeRequest { header, data: data.to_vec().into() };
        raw.runtime.block_on(raw.stub.initialize(tokio_stream::iter([request])))
    };
    let vast = Tensor { shape: vec![1 << 60, 1 << 60], ..floats("a", 0) };
    assert_status(
        initialize(vec![Tensor { name: "b".into(), ..vast.clone() }, vast], &[]),
        "too-large",
        "bytes in flight",
    );
    let half = Tensor { data_type: DataType::F16.into(), ..floats("a", 2) };
    assert_status(initialize(vec![half], &[0; 4]), "invalid", "DATA_TYPE_F16");
    assert_status(initialize(vec![floats("a", 1); 2], &[0; 8]), "invalid", "\"a\"");
    assert_status(initialize(vec![floats("a", 1)], &[0xFF; 4]), "non-finite", "\"a\"");
    assert!(server.store().is_none());
}
