//! ClientHellos made by hand, well formed or not (RFC 8446, section 4.1.2).

pub const SERVER_NAME: u16 = 0;
const PADDING: u16 = 21;

#[derive(Clone)]
pub struct Hello {
    pub session: Vec<u8>,
    /// Type and contents.
    pub extensions: Vec<(u16, Vec<u8>)>,
}

impl Hello {
    /// A TLS 1.3 hello with no key share, to which a real server answers with a retry request.
    pub fn nameless() -> Self {
        let extensions = vec![
            (10, vec![0, 2, 0, 29]), // supported_groups: x25519
            (13, vec![0, 2, 4, 3]),  // signature_algorithms: ECDSA with P-256
            (43, vec![2, 3, 4]),     // supported_versions: 1.3
            (51, vec![0, 0]),        // key_share
        ];
        Self { session: vec![7; 32], extensions }
    }

    /// The name is its last extension.
    pub fn to(name: &str) -> Self {
        Self::nameless().naming(&[name])
    }

    /// Adds one `server_name` extension that lists these names.
    #[must_use]
    pub fn naming(self, names: &[&str]) -> Self {
        let entries = names.iter().flat_map(|name| [&[0][..], &prefixed(name.as_bytes())].concat());
        self.with(SERVER_NAME, &prefixed(&entries.collect::<Vec<_>>()))
    }

    #[must_use]
    pub fn with(mut self, kind: u16, contents: &[u8]) -> Self {
        self.extensions.push((kind, contents.to_vec()));
        self
    }

    /// Offers a key, so that a real server goes on with the handshake.
    #[must_use]
    pub fn with_key(mut self) -> Self {
        self.extensions.retain(|(kind, _)| *kind != 51);
        self.with(51, &prefixed(&[&[0, 29][..], &prefixed(&[9; 32])].concat()))
    }

    /// Puts padding before the other extensions, to make the message this long.
    #[must_use]
    pub fn padded_to(mut self, length: usize) -> Self {
        self.extensions.insert(0, (PADDING, vec![0; length - self.message().len() - 4]));
        self
    }

    /// The handshake message.
    pub fn message(&self) -> Vec<u8> {
        let encode =
            |(kind, contents): &(u16, Vec<u8>)| [&kind.to_be_bytes()[..], &prefixed(contents)].concat();
        let extensions: Vec<_> = self.extensions.iter().flat_map(encode).collect();
        let session = [&[self.session.len() as u8][..], &self.session].concat();
        let suites_and_compression = [0, 2, 0x13, 0x01, 1, 0];
        let body =
            [&[3, 3][..], &[5; 32], &session, &suites_and_compression, &prefixed(&extensions)].concat();
        [&[1][..], &(body.len() as u32).to_be_bytes()[1..], &body].concat()
    }

    /// The message in as few records as it fits.
    pub fn record(&self) -> Vec<u8> {
        self.records(1 << 14)
    }

    /// The message in records of `size` bytes.
    pub fn records(&self, size: usize) -> Vec<u8> {
        self.message().chunks(size).flat_map(handshake_record).collect()
    }
}

pub fn handshake_record(bytes: &[u8]) -> Vec<u8> {
    [&[22, 3, 1][..], &prefixed(bytes)].concat()
}

fn prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes()[..], bytes].concat()
}
