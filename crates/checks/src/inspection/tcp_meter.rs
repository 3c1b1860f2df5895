//! Counts the step's TCP bytes cheaply. Listing connections walks the kernel's whole table, which can take
//! longer than all the rest of a look. So that is done ever more rarely, and known connections are asked by name.

use super::sockets::{self, Bytes, Connection, Ends};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

const MOST_KNOWN: usize = 32;
const SHORTEST_PAUSE: u64 = 120;
const LONGEST_PAUSE: u64 = 1800;

/// Remembers the busiest connections, and when all are to be listed again.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TcpMeter {
    /// These were the busiest at the last listing.
    known: Vec<Ends>,
    first_listing: Option<u64>,
    next_listing: u64,
}

impl TcpMeter {
    /// The bytes of the busiest connections. `now` is in seconds, and `list` is called only when a listing is due.
    pub fn bytes<'a>(
        &mut self,
        now: u64,
        list: impl FnOnce() -> Option<&'a [Connection]>,
    ) -> Option<Bytes> {
        if now < self.next_listing {
            return sockets::bytes_between(&self.known).ok();
        }
        let mut busiest = list()?.to_vec();
        busiest.sort_by_key(|connection| Reverse(connection.bytes));
        busiest.truncate(MOST_KNOWN);
        self.known = busiest.iter().map(|connection| connection.ends).collect();
        let age = now.saturating_sub(*self.first_listing.get_or_insert(now));
        self.next_listing = now + age.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        Some(sockets::bytes_of_each(&busiest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn between_listings_the_bytes_of_a_real_connection_are_still_counted() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut receiver, peer) = listener.accept().unwrap();
        let ends = Ends {
            own: receiver.local_addr().unwrap(),
            peer,
            interface: 0,
        };
        let listed = [Connection {
            inode: 0,
            ends,
            was_accepted: true,
            bytes: 0,
        }];
        let mut meter = TcpMeter::default();
        let sum = |bytes: Option<Bytes>| bytes.map(|bytes| bytes.values().sum::<u64>());
        assert_eq!(sum(meter.bytes(1000, || Some(&listed))), Some(0));
        sender.write_all(&[0; 5000]).unwrap();
        receiver.read_exact(&mut [0; 5000]).unwrap();
        assert_eq!(
            sum(meter.bytes(1100, || panic!("it is too soon to list again"))),
            Some(5000)
        );
        drop(sender);
        assert_eq!(receiver.read(&mut [0]).unwrap(), 0);
        assert_eq!(
            sum(meter.bytes(1110, || panic!("it is too soon to list again"))),
            Some(0)
        );
        assert_eq!(sum(meter.bytes(1120, || Some(&[]))), Some(0));
    }
}
