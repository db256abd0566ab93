BEGIN TRANSACTION;
CREATE TABLE msgflow_records (
	pk TEXT NOT NULL,
	sk TEXT NOT NULL,
	format SMALLINT NOT NULL,
	revision TEXT NOT NULL,
	data TEXT NOT NULL,
	expires DOUBLE,
	PRIMARY KEY (pk, sk)
);
INSERT INTO "msgflow_records" VALUES('msgflow','position',1,'-','2',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#outbox#0','0000000000000001#00000000#578a630b201f472c8fd109600a011a92',1,'578a630b201f472c8fd109600a011a92','{"v":1,"value":{"id":"unsent-1","type":"Shipped","key":"order:a","since":1798532580.0234146,"message":{"to":{"kind":"topic","reference":"out.fifo"},"body":"{\"order\":\"a\",\"n\":1}","attributes":{"type":{"DataType":"String","StringValue":"Shipped"},"msgflow":{"DataType":"String","StringValue":"{\"v\":1,\"id\":\"unsent-1\",\"key\":\"order:a\"}"}},"group":"order:a","deduplication":"c8b6306face10c1d7bfefd6176dbc710"}}}',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#outbox#0','0000000000000002#00000000#1e9118b16b1c4370bc5a4fbd8cf3798b',1,'1e9118b16b1c4370bc5a4fbd8cf3798b','{"v":1,"value":{"id":"unsent-2","type":"Shipped","key":"order:a","since":1798532580.0385108,"message":{"to":{"kind":"topic","reference":"out.fifo"},"body":"{\"order\":\"a\",\"n\":2}","attributes":{"type":{"DataType":"String","StringValue":"Shipped"},"msgflow":{"DataType":"String","StringValue":"{\"v\":1,\"id\":\"unsent-2\",\"key\":\"order:a\"}"}},"group":"order:a","deduplication":"337bd18920eefdfddee613eb7aebe92e"}}}',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#timer#9a96c1d7282fefd3a14dc0edccbc1b41','-',1,'f07fa664e2bc41bf88b7cbd64a5a73dc','{"v":1,"value":{"entry":"0001893502800000#1798532580049642#000000000000#6570b81b025148208e1899c7099319af","id":"kept"}}',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#timer#c8c317de489c9971a7dbb62622af5caf','-',1,'f07fa664e2bc41bf88b7cbd64a5a73dc','{"v":1,"value":{"entry":"0001893502800000#1798532580053382#000000000001#466ce719a8964d67987cfe38a8783477","id":"other"}}',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#timers#0','0001893502800000#1798532580049642#000000000000#6570b81b025148208e1899c7099319af',1,'f07fa664e2bc41bf88b7cbd64a5a73dc','{"v":1,"value":{"id":"kept","type":"Shipped","key":"order:a","since":1798532580.0496428,"message":{"to":{"kind":"topic","reference":"out.fifo"},"body":"{\"order\":\"a\",\"n\":4}","attributes":{"type":{"DataType":"String","StringValue":"Shipped"},"msgflow":{"DataType":"String","StringValue":"{\"v\":1,\"id\":\"kept\",\"key\":\"order:a\",\"timer\":\"frozen#timer#9a96c1d7282fefd3a14dc0edccbc1b41\"}"}},"group":"order:a","deduplication":"7b12262af7221479972642679647176a"},"due":1893502800.0,"timer":"kept"}}',NULL);
INSERT INTO "msgflow_records" VALUES('frozen#timers#0','0001893502800000#1798532580053382#000000000001#466ce719a8964d67987cfe38a8783477',1,'f07fa664e2bc41bf88b7cbd64a5a73dc','{"v":1,"value":{"id":"other","type":"Shipped","key":"order:a","since":1798532580.0533824,"message":{"to":{"kind":"topic","reference":"out.fifo"},"body":"{\"order\":\"a\",\"n\":5}","attributes":{"type":{"DataType":"String","StringValue":"Shipped"},"msgflow":{"DataType":"String","StringValue":"{\"v\":1,\"id\":\"other\",\"key\":\"order:a\",\"timer\":\"frozen#timer#c8c317de489c9971a7dbb62622af5caf\"}"}},"group":"order:a","deduplication":"930dabe4d0616dd44283773f3af23c04"},"due":1893502800.0,"timer":"other"}}',NULL);
CREATE INDEX msgflow_records_expires ON msgflow_records (expires);
COMMIT;
