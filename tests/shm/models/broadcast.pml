/* A broadcast channel: shm/channel/audience.cc, subscriber.cc and their part of ring.cc, with a step for each access
 * to shared memory. Any process may die before any step. A subscriber joins at any moment, perhaps in a dead one's seat.
 *
 * It checks that a held message is whole and never changes, that none comes twice or from before its subscriber
 * joined, that a sender's order holds, that without DROPS a subscriber gets all that it is owed, that no message is
 * reported missed and then comes, and that no survivor waits for ever. A sleep is a guard, as in ring.pml, which also
 * has what the two kinds of channel share: closing and pins. Here the channel is closed once its senders have ended.
 *
 * SENDERS send EACH to SUBSCRIBERS, who have SEATS, and up to DEATHS of them die.
 */
#define SLOTS 2
#define MESSAGES (SENDERS * EACH)

#define FREE 0
#define FILLING 1
#define READY 2
#define COMMITTING 4
#define STATE(w) ((w) & 3)
#define VALUE(w) ((w) >> 3)
#define NONE 255

#define TAKEN_SEATS ((seat[0] != 0) | (seat[1] != 0) << 1)
#define IS_UNREAD(s) ((unread[s] & TAKEN_SEATS) != 0)
#define IS_BEING_READ(s) ((reading[s] & TAKEN_SEATS) != 0)
#define IS_WAITING(s) (STATE(word[s]) == READY && !(reading[s] & mine) && (unread[s] & mine))
#define IS_USABLE(s) (STATE(word[s]) != FILLING && !IS_BEING_READ(s) && (word[s] == FREE || DROPS || !IS_UNREAD(s)))
#define IS_ORPHAN(s) (STATE(word[s]) == FILLING && !alive[VALUE(word[s])])
#define IS_DEAD(i) (seat[i] != 0 && !alive[seat[i]])
#define HAVE_SENDERS_ENDED (ended == (1 << SENDERS) - 1)

byte word[SLOTS];
byte least_number[SLOTS];
byte payload[SLOTS] = NONE;
byte unread[SLOTS];
byte reading[SLOTS];
byte seat[2];
byte next_sequence;
bool alive[SENDERS + SUBSCRIBERS + 1] = true;

/* These only watch. */
byte committed; /* A bit for each number. */
byte ended;     /* A bit for each sender. */

/* Each recovery is one CAS from a word that names the dead, so it is one step here. */
#define REAP \
  d_step { IS_ORPHAN(0) -> word[0] = FREE } :: d_step { IS_ORPHAN(1) -> word[1] = FREE }
#define REAP_SEATS \
  d_step { IS_DEAD(0) -> seat[0] = 0 } :: d_step { IS_DEAD(1) -> seat[1] = 0 }

proctype sender(byte me) {
  byte seen, slot, sent, number, mask;
  {
    do
    :: sent == EACH -> break
    :: else ->
       /* Any slot will do, which covers every choice that the code makes from a stale look. */
again: if
       :: d_step { IS_USABLE(0) -> slot = 0; seen = word[0] }
       :: d_step { IS_USABLE(1) -> slot = 1; seen = word[1] }
       :: if :: REAP :: REAP_SEATS fi; goto again
       fi;
       if
       :: d_step { word[slot] == seen -> word[slot] = me << 3 | FILLING; seen = 0 }
       :: atomic { word[slot] != seen -> seen = 0; slot = 0 }; goto again
       fi;
#ifndef BUG_NO_SECOND_LOOK_AT_READERS
       if
       :: IS_BEING_READ(slot) -> word[slot] = FREE; goto again
       :: else
       fi;
#endif
       payload[slot] = NONE;
       payload[slot] = (me - 1) * EACH + sent;
#if DROPS
       number = next_sequence;
       d_step { least_number[slot] = number; number = 0 };
#ifndef BUG_UNANNOUNCED_COMMIT
       word[slot] = word[slot] | COMMITTING;
#endif
#endif
#ifdef BUG_SEATS_READ_EARLY
       mask = TAKEN_SEATS;
#endif
       d_step { number = next_sequence; next_sequence++ };
#ifndef BUG_SEATS_READ_EARLY
       mask = (seat[0] != 0);
       mask = mask | (seat[1] != 0) << 1;
#endif
       d_step { unread[slot] = mask; mask = 0 };
       d_step { word[slot] = number << 3 | READY; committed = committed | 1 << number; sent++; least_number[slot] = 0; number = 0; slot = 0 }
    od
  } unless { d_step { !alive[me] -> seen = 0; slot = 0; sent = 0; number = 0; mask = 0 } };
  ended = ended | 1 << (me - 1)
}

inline look(end) {
  do
  :: d_step {
       i < end ->
       if
       :: IS_WAITING(i) && word[i] < seen -> seen = word[i]; slot = i
       :: else
       fi;
       i++
     }
  :: d_step { i >= end -> i = 0 }; break
  od
}

inline count_missed() {
  d_step { end = (VALUE(seen) < end -> end : VALUE(seen) + 1); accounted++; assert(accounted <= end - start) };
#if DROPS
  value = end - start - accounted;
  do
  :: d_step {
       i < SLOTS && value > 0 ->
       if
       :: IS_WAITING(i) && VALUE(word[i]) < end || (word[i] & COMMITTING) && least_number[i] < end -> value--
       :: else
       fi;
       i++
     }
  :: else -> break
  od;
  atomic { accounted = accounted + value; assert(SENDERS > 1 || accounted == end - start); i = 0; value = 0 }
#endif
}

proctype subscriber(byte me) {
  byte i, seen, value, slot, mine, start, end, accounted;
  byte numbers, messages; /* A bit for each that it has had. */
  {
    do
    :: d_step { seat[0] == 0 -> seat[0] = me; mine = 1 }; break
    :: d_step { SEATS > 1 && seat[0] != 0 && seat[1] == 0 -> seat[1] = me; mine = 2 }; break
    :: REAP_SEATS
    od;
    atomic { start = next_sequence; end = start };
#ifndef BUG_OLD_BITS_STAY
    reading[0] = reading[0] & ~mine;
    reading[1] = reading[1] & ~mine;
#endif
    do
    :: IS_WAITING(0) || IS_WAITING(1) ->
       d_step { seen = NONE; slot = 0 };
       look(SLOTS);
       value = slot;
       look(value);
       value = 0;
       if
       :: seen != NONE ->
          reading[slot] = reading[slot] | mine;
          if
#ifdef BUG_NO_SECOND_LOOK_AT_WORD
          :: unread[slot] & mine ->
#else
          :: word[slot] == seen && (unread[slot] & mine) ->
#endif
             if
             :: VALUE(seen) >= start ->
                count_missed();
                d_step {
                  value = payload[slot];
                  assert(value != NONE && (committed & 1 << VALUE(seen)) && !(numbers & 1 << VALUE(seen)));
                  assert(((messages & (1 << (value / EACH + 1) * EACH) - 1) >> value) == 0);
                  numbers = numbers | 1 << VALUE(seen);
                  messages = messages | 1 << value
                };
                d_step { assert(payload[slot] == value); value = 0 }
             :: else
             fi;
             unread[slot] = unread[slot] & ~mine
          :: else
          fi;
          d_step { reading[slot] = reading[slot] & ~mine; seen = 0; slot = 0 }
       :: else -> seen = 0
       fi
    :: REAP
    :: d_step {
         HAVE_SENDERS_ENDED && STATE(word[0]) != FILLING && STATE(word[1]) != FILLING && !IS_WAITING(0) && !IS_WAITING(1) ->
         assert(DROPS || numbers == committed >> start << start);
         seat[mine - 1] = 0
       };
       break
    od
  } unless { !alive[me] };
  atomic { i = 0; seen = 0; value = 0; slot = 0; mine = 0; start = 0; end = 0; accounted = 0; numbers = 0; messages = 0 }
}

init {
  byte p, deaths;
  atomic {
    for (p : 1 .. SENDERS) { run sender(p) };
    for (p : SENDERS + 1 .. SENDERS + SUBSCRIBERS) { run subscriber(p) };
    p = 0
  };
  do
  :: atomic { deaths < DEATHS -> select(p : 1 .. SENDERS + SUBSCRIBERS); alive[p] = false; p = 0; deaths++ }
  :: break
  od
}
