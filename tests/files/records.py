"""Files of records, written by their makers."""

import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordWriter

RECORDS = [b"%d\0" % i * (i % 4) for i in range(300)]


def tfrecord(path, records=RECORDS, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def array_record(path, records=RECORDS, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path
