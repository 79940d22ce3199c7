-- Format 1. docs/postgres-format.md explains each table.

CREATE TABLE wow_format (format integer NOT NULL);

CREATE TABLE counter (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    position bigint NOT NULL
);
INSERT INTO counter (position) VALUES (0);

CREATE TABLE records (
    log bigint NOT NULL,
    position bigint NOT NULL,
    version bigint,
    checksum bigint NOT NULL,
    id bytea NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (log, position),
    UNIQUE (id, log, version)
);
CREATE INDEX stream_starts ON records (log, id) WHERE version = 1;

CREATE TABLE rows (
    checksum bigint NOT NULL,
    space_hash bigint NOT NULL,
    space bytea NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (space_hash, key)
) WITH (fillfactor = 70);

CREATE TABLE receipts (
    owner_hash bigint NOT NULL,
    request_hash bigint NOT NULL,
    program bigint NOT NULL,
    expires double precision NOT NULL,
    checksum bigint NOT NULL,
    id bytea NOT NULL,
    request bytea NOT NULL,
    body bytea NOT NULL
);
CREATE INDEX receipts_by_request ON receipts (owner_hash, request_hash);
CREATE INDEX receipts_by_expiry ON receipts (expires);

CREATE TABLE nodes (
    node bigint GENERATED ALWAYS AS IDENTITY (MAXVALUE 8388607 CYCLE) PRIMARY KEY,
    last_commit bigint NOT NULL DEFAULT 0,
    expires timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE members (
    program bigint,
    role bytea,
    node bigint,
    PRIMARY KEY (program, role, node)
);

CREATE TABLE leases (
    program bigint,
    role bytea,
    partition bigint,
    node bigint NOT NULL,
    epoch bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (program, role, partition),
    UNIQUE (node, epoch)
);

CREATE TABLE messages (
    ticket bigint PRIMARY KEY,
    arrival bigint GENERATED ALWAYS AS IDENTITY,
    program bigint NOT NULL,
    partition bigint NOT NULL,
    body bytea NOT NULL,
    answer bytea
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX messages_waiting ON messages (program, partition) WHERE answer IS NULL;

-- Wake the other nodes, if there are any, once this transaction commits.
CREATE FUNCTION announce(me bigint, news text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM nodes WHERE node <> me AND expires > now()) THEN
        PERFORM pg_notify(current_schema(), me || ' ' || news);
    END IF;
END $$;

-- Store all of a group, or else none of it and say what stands in the way.
CREATE FUNCTION commit_group(
    me bigint, serial bigint, at double precision, epochs bigint[],
    tickets bigint[], answers bytea[],
    asked_owners bigint[], asked_hashes bigint[], asked_programs bigint[], asked_ids bytea[],
    asked_requests bytea[], receipt_bodies bytea[], receipt_expiries double precision[],
    receipt_checksums bigint[],
    erased_logs bigint[], erased_ids bytea[], erased_owners bigint[],
    row_hashes bigint[], row_spaces bytea[], row_keys bytea[], row_values bytea[],
    row_checksums bigint[],
    deleted_hashes bigint[], deleted_keys bytea[],
    released_owners bigint[], released_hashes bigint[], released_programs bigint[],
    released_ids bytea[], released_requests bytea[], released_expiries double precision[],
    record_logs bigint[], record_versions bigint[], record_checksums bigint[], record_ids bytea[],
    record_bodies bytea[],
    OUT reached bigint, OUT lost bigint[], OUT withdrawn bigint[], OUT known bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    done bigint;
    expired tid[];
BEGIN
    -- Whoever takes a lease away locks this row first, so the leases cannot change from here on.
    SELECT last_commit INTO STRICT done FROM nodes WHERE node = me FOR UPDATE;
    IF done = serial THEN
        SELECT position INTO reached FROM counter;
        RETURN;
    END IF;
    IF epochs <> '{}' THEN
        SELECT array_agg(e) INTO lost FROM unnest(epochs) AS e
        WHERE e NOT IN (SELECT epoch FROM leases WHERE node = me AND epoch = ANY (epochs));
    END IF;
    IF tickets <> '{}' AND lost IS NULL THEN
        SELECT array_agg(t) INTO withdrawn FROM unnest(tickets) AS t
        WHERE NOT EXISTS (SELECT FROM messages WHERE ticket = t AND answer IS NULL FOR UPDATE);
    END IF;
    SELECT array_agg(a.n) FILTER (WHERE r.expires > at),
        array_agg(r.ctid) FILTER (WHERE r.expires <= at)
    INTO known, expired
    FROM unnest(asked_owners, asked_hashes, asked_programs, asked_ids, asked_requests)
        WITH ORDINALITY AS a (owner_hash, request_hash, program, id, request, n),
    LATERAL (
        SELECT ctid, expires FROM receipts
        WHERE (owner_hash, request_hash, program, id, request)
            = (a.owner_hash, a.request_hash, a.program, a.id, a.request)
        OFFSET 0
    ) AS r;
    IF coalesce(lost, withdrawn, known) IS NOT NULL THEN
        RETURN;
    END IF;

    UPDATE nodes SET last_commit = serial, expires = greatest(expires, now()) WHERE node = me;
    IF expired IS NOT NULL THEN
        DELETE FROM receipts WHERE ctid = ANY (expired) AND expires <= at;
    END IF;
    FOR n IN 1 .. cardinality(erased_logs) LOOP
        DELETE FROM records WHERE id = erased_ids[n] AND log = erased_logs[n];
        DELETE FROM receipts
        WHERE owner_hash = erased_owners[n] AND program = erased_logs[n] AND id = erased_ids[n];
    END LOOP;
    INSERT INTO receipts (owner_hash, request_hash, program, id, request, body, expires, checksum)
    SELECT * FROM unnest(
        asked_owners, asked_hashes, asked_programs, asked_ids, asked_requests, receipt_bodies,
        receipt_expiries, receipt_checksums
    ) AS a (owner_hash, request_hash, program, id, request, body, expires, checksum)
    WHERE checksum >= 0;
    IF row_hashes <> '{}' THEN
        INSERT INTO rows (space_hash, space, key, value, checksum)
        SELECT * FROM unnest(row_hashes, row_spaces, row_keys, row_values, row_checksums)
        ON CONFLICT (space_hash, key)
        DO UPDATE SET value = excluded.value, checksum = excluded.checksum;
    END IF;
    IF deleted_hashes <> '{}' THEN
        DELETE FROM rows AS r USING unnest(deleted_hashes, deleted_keys) AS d (space_hash, key)
        WHERE (r.space_hash, r.key) = (d.space_hash, d.key);
    END IF;
    IF tickets <> '{}' THEN
        UPDATE messages SET answer = a.answer, body = ''
        FROM unnest(tickets, answers) AS a (ticket, answer) WHERE messages.ticket = a.ticket;
    END IF;

    -- The counter stays locked until the commit, so positions become visible in their order.
    UPDATE counter SET position = position + cardinality(record_logs)
    WHERE record_logs <> '{}' OR released_owners <> '{}' RETURNING position INTO reached;
    IF NOT FOUND THEN
        SELECT position INTO reached FROM counter;
    END IF;
    IF released_owners <> '{}' THEN
        UPDATE receipts AS r SET expires = a.expires
        FROM unnest(
            released_owners, released_hashes, released_programs, released_ids, released_requests,
            released_expiries
        ) AS a (owner_hash, request_hash, program, id, request, expires)
        WHERE (r.owner_hash, r.request_hash, r.program, r.id, r.request)
            = (a.owner_hash, a.request_hash, a.program, a.id, a.request)
            AND (r.expires > at) IS TRUE;  -- written so that the index of expiries is not used
    END IF;
    INSERT INTO records (log, position, version, checksum, id, body)
    SELECT log, reached - cardinality(record_logs) + n, nullif(version, 0), checksum, id, body
    FROM unnest(record_logs, record_versions, record_checksums, record_ids, record_bodies)
        WITH ORDINALITY AS r (log, version, checksum, id, body, n);
    PERFORM announce(me, CASE WHEN tickets = '{}' THEN 'commit ' ELSE 'answers ' END || reached);
END $$;

-- Keep this node alive, and free what dead nodes hold. Every change to leases starts here.
CREATE FUNCTION stay_alive(me bigint, seconds double precision) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    dead bigint[];
BEGIN
    UPDATE nodes SET expires = clock_timestamp() + seconds * interval '1 second'
    WHERE node = me RETURNING node INTO STRICT me;
    -- After a restart of the server, every node gets a whole lease's time to come back.
    SELECT array_agg(node) INTO dead FROM (
        SELECT node FROM nodes AS n
        WHERE expires < now() AND pg_postmaster_start_time() + seconds * interval '1 second' < now()
            AND (EXISTS (SELECT FROM leases WHERE node = n.node)
                OR EXISTS (SELECT FROM members WHERE node = n.node))
        FOR UPDATE SKIP LOCKED
    ) AS expired;
    IF dead IS NOT NULL THEN
        DELETE FROM leases WHERE node = ANY (dead);
        DELETE FROM members WHERE node = ANY (dead);
        PERFORM announce(me, 'leases');
    END IF;
END $$;

-- Give up some leases, and take free ones up to an even share of each role that is wanted.
CREATE FUNCTION renew(
    me bigint, seconds double precision, released bigint[],
    programs bigint[], roles bytea[], sizes bigint[], OUT quotas bigint[], OUT held json
) LANGUAGE plpgsql AS $$
DECLARE
    changed boolean;
    quota bigint;
    missing bigint;
BEGIN
    PERFORM stay_alive(me, seconds);
    DELETE FROM leases WHERE node = me AND epoch = ANY (released);
    changed := FOUND;
    DELETE FROM members
    WHERE node = me AND (program, role) NOT IN (SELECT * FROM unnest(programs, roles));
    changed := changed OR FOUND;
    INSERT INTO members SELECT *, me FROM unnest(programs, roles) ON CONFLICT DO NOTHING;
    IF changed OR FOUND THEN
        PERFORM announce(me, 'leases');
    END IF;
    quotas := '{}';
    FOR n IN 1 .. cardinality(programs) LOOP
        SELECT (sizes[n] + count(*) FILTER (WHERE node > me)) / count(*) INTO quota
        FROM members WHERE program = programs[n] AND role = roles[n];
        quotas := quotas || quota;
        SELECT quota - count(*) INTO missing
        FROM leases WHERE program = programs[n] AND role = roles[n] AND node = me;
        CONTINUE WHEN missing <= 0;
        -- Two nodes that took free leases at once would both reach for the same ones.
        PERFORM pg_advisory_xact_lock('leases'::regclass::oid::integer, 0);
        INSERT INTO leases (program, role, partition, node)
        SELECT programs[n], roles[n], p, me FROM generate_series(0, sizes[n] - 1) AS p
        WHERE p NOT IN (
            SELECT partition FROM leases WHERE program = programs[n] AND role = roles[n]
        )
        LIMIT missing;
    END LOOP;
    SELECT coalesce(json_agg(json_build_array(program, encode(role, 'hex'), partitions)), '[]')
    INTO held FROM (
        SELECT program, role, json_agg(json_build_array(partition, epoch)) AS partitions
        FROM leases WHERE node = me GROUP BY program, role
    ) AS mine;
END $$;

-- Take exactly these leases, under new epochs, unless another node has one of them.
CREATE FUNCTION take(
    me bigint, seconds double precision, of_program bigint, of_role bytea, partitions bigint[],
    OUT epochs bigint[]
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM stay_alive(me, seconds);
    PERFORM pg_advisory_xact_lock('leases'::regclass::oid::integer, 0);
    IF NOT EXISTS (
        SELECT FROM leases WHERE program = of_program AND role = of_role
            AND partition = ANY (partitions) AND node <> me
    ) THEN
        DELETE FROM leases
        WHERE program = of_program AND role = of_role AND partition = ANY (partitions);
        WITH taken AS (
            INSERT INTO leases (program, role, partition, node)
            SELECT of_program, of_role, unnest(partitions), me RETURNING epoch
        ) SELECT array_agg(epoch) INTO epochs FROM taken;
    END IF;
END $$;

-- Post and withdraw this node's messages, and fetch their answers and the messages for its lanes.
CREATE FUNCTION exchange(
    me bigint, tickets bigint[], programs bigint[], partitions bigint[], bodies bytea[],
    withdrawals bigint[], finished bigint[], awaited bigint[], in_hand bigint[], room bigint,
    page_bytes bigint,
    OUT withdrawn bigint[], OUT answered bigint[], OUT answers bytea[], OUT gone bigint[],
    OUT new_tickets bigint[], OUT new_epochs bigint[], OUT new_bodies bytea[], OUT more boolean
) LANGUAGE plpgsql AS $$
BEGIN
    -- Without its row, a node's answered messages may have been removed, and would look withdrawn.
    SELECT node INTO STRICT me FROM nodes WHERE node = me;
    INSERT INTO messages (ticket, program, partition, body)
    SELECT * FROM unnest(tickets, programs, partitions, bodies) ON CONFLICT DO NOTHING;
    DELETE FROM messages WHERE ticket = ANY (finished);
    IF withdrawals <> '{}' THEN
        -- One that is locked is being answered.
        DELETE FROM messages WHERE ticket = ANY (ARRAY(
            SELECT m.ticket FROM unnest(withdrawals) AS t, LATERAL (
                SELECT ticket FROM messages WHERE ticket = t AND answer IS NULL
                FOR UPDATE SKIP LOCKED
            ) AS m
        ));
        SELECT array_agg(t) INTO withdrawn FROM unnest(withdrawals) AS t
        WHERE NOT EXISTS (SELECT FROM messages WHERE ticket = t);
    END IF;
    IF tickets <> '{}' OR withdrawals <> '{}' THEN
        PERFORM announce(me, 'mail');
    ELSE
        SET LOCAL synchronous_commit = off;
    END IF;

    SELECT array_agg(ticket), array_agg(answer), bool_or(bytes >= page_bytes)
    INTO answered, answers, more FROM (
        SELECT ticket, answer, sum(octet_length(answer)) OVER (ORDER BY ticket) AS bytes
        FROM messages WHERE ticket = ANY (awaited) AND answer IS NOT NULL
    ) AS a WHERE bytes - octet_length(answer) < page_bytes;

    WITH waiting AS MATERIALIZED (
        SELECT m.*, l.epoch FROM leases AS l, LATERAL (
            SELECT ticket, arrival, body FROM messages
            WHERE program = l.program AND partition = l.partition AND answer IS NULL OFFSET 0
        ) AS m WHERE l.node = me AND l.role = ''
    ), fresh AS (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY arrival) AS bytes
        FROM waiting WHERE ticket NOT IN (SELECT unnest(in_hand)) ORDER BY arrival LIMIT room
    )
    SELECT array_agg(ticket), array_agg(epoch), array_agg(body),
        more OR bool_or(bytes >= page_bytes) OR count(*) = nullif(room, 0),
        (SELECT array_agg(t) FROM unnest(in_hand) AS t WHERE t NOT IN (SELECT ticket FROM waiting))
    INTO new_tickets, new_epochs, new_bodies, more, gone
    FROM fresh WHERE bytes - octet_length(body) < page_bytes;
END $$;

-- Remove a node, with its leases and its messages.
CREATE FUNCTION forget_node(gone bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM nodes WHERE node = gone;
    DELETE FROM leases WHERE node = gone;
    DELETE FROM members WHERE node = gone;
    DELETE FROM messages WHERE ticket BETWEEN gone << 40 AND (gone << 40) + ((1::bigint << 40) - 1);
    PERFORM announce(gone, 'leases');
END $$;
