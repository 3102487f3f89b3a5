//! Writes a database in the format of bbolt, in which etcd keeps its data.

use std::hash::Hasher;
use std::io::{self, Seek, SeekFrom, Write};

const PAGE: usize = 4096;
const MAGIC: u32 = 0xED0C_DAED;
const FORMAT_VERSION: u32 = 2;
const BRANCH_PAGE: u16 = 0x01;
const LEAF_PAGE: u16 = 0x02;
const META_PAGE: u16 = 0x04;
const FREELIST_PAGE: u16 = 0x10;
/// After the two meta pages.
const FREELIST: u64 = 2;
const BUCKET_ELEMENT: u32 = 1;
/// Of a page, and of each element in it.
const HEADER: usize = 16;
/// With keys as short as etcd's, so many fit in a page.
const CHILDREN: usize = 100;

/// Takes one bucket after the other, each with its keys in ascending order, and holds a page at a time.
pub struct Writer<W> {
    file: W,
    next_page: u64,
    leaf: Vec<(Vec<u8>, Vec<u8>)>,
    /// The first key and the page of each leaf of this bucket so far.
    leaves: Vec<(Vec<u8>, u64)>,
    buckets: Vec<(Vec<u8>, Vec<u8>)>,
}

impl<W: Write + Seek> Writer<W> {
    pub fn new(mut file: W) -> io::Result<Self> {
        file.write_all(&[0; 2 * PAGE])?;
        let mut this = Self { file, next_page: FREELIST, leaf: Vec::new(), leaves: Vec::new(), buckets: Vec::new() };
        this.page(FREELIST_PAGE, 0, &[]).map(|_| this)
    }

    pub fn put(&mut self, key: &[u8], value: Vec<u8>) -> io::Result<()> {
        self.leaf.push((key.into(), value));
        let size: usize = self.leaf.iter().map(|(key, value)| HEADER + key.len() + value.len()).sum();
        if size < 4 * PAGE { Ok(()) } else { self.end_leaf(0) }
    }

    /// Names the keys that were put since the last bucket.
    pub fn end_bucket(&mut self, name: &str) -> io::Result<()> {
        let (root, sequence) = (self.end_tree(0)?, 0);
        self.buckets.push((name.into(), [root, sequence].map(u64::to_ne_bytes).concat()));
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.leaf = std::mem::take(&mut self.buckets);
        self.leaf.sort();
        let (root, pages) = (self.end_tree(BUCKET_ELEMENT)?, self.next_page);
        self.file.seek(SeekFrom::Start(0))?;
        self.next_page = 0;
        for transaction in [0, 1] {
            let (flags, sequence) = (0, 0);
            let mut body = [MAGIC, FORMAT_VERSION, small(PAGE)?, flags].map(u32::to_ne_bytes).concat();
            body.extend([root, sequence, FREELIST, pages, transaction].map(u64::to_ne_bytes).concat());
            let mut checksum = fnv::FnvHasher::default();
            checksum.write(&body);
            self.page(META_PAGE, 0, &[body, checksum.finish().to_ne_bytes().into()].concat())?;
        }
        self.file.flush().map(|()| self.file)
    }

    /// Returns its root.
    fn end_tree(&mut self, flags: u32) -> io::Result<u64> {
        if !self.leaf.is_empty() || self.leaves.is_empty() {
            self.end_leaf(flags)?;
        }
        let mut level = std::mem::take(&mut self.leaves);
        while level.len() > 1 {
            // Evenly, since a branch must have two children.
            let (count, parents) = (level.len(), level.len().div_ceil(CHILDREN));
            let part = |number| &level[number * count / parents..(number + 1) * count / parents];
            level = (0..parents).map(|number| self.branch(part(number))).collect::<Result<_, _>>()?;
        }
        Ok(level[0].1)
    }

    fn end_leaf(&mut self, flags: u32) -> io::Result<()> {
        let (leaf, mut headers, mut contents) = (std::mem::take(&mut self.leaf), Vec::new(), Vec::new());
        for (index, (key, value)) in leaf.iter().enumerate() {
            let offset = (leaf.len() - index) * HEADER + contents.len();
            headers
                .extend([flags, small(offset)?, small(key.len())?, small(value.len())?].map(u32::to_ne_bytes).concat());
            contents.extend(key.iter().chain(value));
        }
        let page = self.page(LEAF_PAGE, leaf.len(), &[headers, contents].concat())?;
        self.leaves.push((leaf.into_iter().next().unwrap_or_default().0, page));
        Ok(())
    }

    fn branch(&mut self, children: &[(Vec<u8>, u64)]) -> io::Result<(Vec<u8>, u64)> {
        let (mut headers, mut keys) = (Vec::new(), Vec::new());
        for (index, (key, page)) in children.iter().enumerate() {
            let offset = (children.len() - index) * HEADER + keys.len();
            headers.extend([small(offset)?, small(key.len())?].map(u32::to_ne_bytes).concat());
            headers.extend(page.to_ne_bytes());
            keys.extend(key);
        }
        Ok((children[0].0.clone(), self.page(BRANCH_PAGE, children.len(), &[headers, keys].concat())?))
    }

    /// One that is too long runs on into the next. Returns its number.
    fn page(&mut self, kind: u16, elements: usize, body: &[u8]) -> io::Result<u64> {
        let (number, length) = (self.next_page, (HEADER + body.len()).div_ceil(PAGE));
        let (elements, overflow) = (small::<u16>(elements)?, small::<u32>(length - 1)?);
        let header = [&number.to_ne_bytes()[..], &kind.to_ne_bytes(), &elements.to_ne_bytes(), &overflow.to_ne_bytes()];
        let mut page = [&header.concat(), body].concat();
        page.resize(length * PAGE, 0);
        self.next_page += u64::from(overflow) + 1;
        self.file.write_all(&page).map(|()| number)
    }
}

fn small<T: TryFrom<usize>>(number: usize) -> io::Result<T> {
    T::try_from(number).map_err(|_| io::ErrorKind::FileTooLarge.into())
}
