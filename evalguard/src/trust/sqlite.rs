//! Writes an SQLite database of one small table (<https://www.sqlite.org/fileformat2.html>).

const PAGE: usize = 16 << 10;
const TABLE_LEAF: u8 = 13;

pub enum Value<'a> {
    Null,
    Integer(u32),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// `None` if the rows do not fit one page.
pub fn database(table: &str, columns: &str, rows: &[Vec<Value<'_>>]) -> Option<Vec<u8>> {
    let mut header = b"SQLite format 3\0".to_vec();
    header.extend((PAGE as u16).to_be_bytes());
    // The journal's kind, no reserved space, and the fixed payload fractions.
    header.extend([1, 1, 0, 64, 32, 32]);
    // The change counter, the pages, an empty free list, the schema's cookie and format, and UTF-8.
    header.extend([1, 2, 0, 0, 1, 4, 0, 0, 1].map(u32::to_be_bytes).concat());
    header.resize(100, 0);

    let statement = format!("CREATE TABLE {table} ({columns})");
    let schema = vec![
        Value::Text("table"),
        Value::Text(table),
        Value::Text(table),
        Value::Integer(2),
        Value::Text(&statement),
    ];
    Some([page(header, &[schema])?, page(Vec::new(), rows)?].concat())
}

/// Appends a leaf of a table's tree to `page`, and fills it up.
fn page(mut page: Vec<u8>, rows: &[Vec<Value<'_>>]) -> Option<Vec<u8>> {
    let mut cells = Vec::new();
    let mut pointers = Vec::new();
    for (id, row) in (1..).zip(rows) {
        let record = record(row);
        cells = [varint(record.len()), varint(id), record, cells].concat();
        pointers.extend((PAGE.checked_sub(cells.len())? as u16).to_be_bytes());
    }
    let start = PAGE - cells.len();
    page.extend([TABLE_LEAF, 0, 0]);
    page.extend([rows.len() as u16, start as u16].map(u16::to_be_bytes).concat());
    page.push(0);
    page.extend(pointers);
    // A record longer than this would have to spill onto another page.
    (page.len() + 35 <= start).then(|| {
        page.resize(start, 0);
        [page, cells].concat()
    })
}

fn record(row: &[Value<'_>]) -> Vec<u8> {
    let (mut types, mut body) = (Vec::new(), Vec::new());
    for value in row {
        let (kind, bytes) = match value {
            Value::Null => (0, Vec::new()),
            Value::Integer(number) => (4, number.to_be_bytes().into()),
            Value::Blob(bytes) => (12 + 2 * bytes.len(), bytes.to_vec()),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes().into()),
        };
        types.extend(varint(kind));
        body.extend(bytes);
    }
    // The header's length counts its own bytes.
    let length = types.len() + varint(types.len() + 1).len();
    [varint(length), types, body].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = vec![(number & 0x7f) as u8];
    while number > 0x7f {
        number >>= 7;
        bytes.insert(0, number as u8 | 0x80);
    }
    bytes
}
